//! The user behind `sudo`, and dropping root to become that user.

use std::env;
use std::ffi::CString;
use std::path::PathBuf;

use nix::unistd::{self, Gid, Uid, User};

/// The user who started memprof through `sudo`.
#[derive(Clone, Debug)]
pub struct SudoUser {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub name: String,
    pub home: Option<PathBuf>,
}

impl SudoUser {
    pub fn current() -> Option<Self> {
        let number = |name| env::var(name).ok()?.parse().ok();
        let (uid, gid) = (Uid::from_raw(number("SUDO_UID")?), Gid::from_raw(number("SUDO_GID")?));
        if !unistd::geteuid().is_root() || uid.is_root() {
            return None;
        }
        let account = User::from_uid(uid).ok().flatten();
        let name = account.as_ref().map_or_else(|| uid.to_string(), |account| account.name.clone());
        let groups =
            CString::new(name.as_str()).ok().and_then(|name| unistd::getgrouplist(&name, gid).ok());
        Some(Self {
            uid,
            gid,
            groups: groups.unwrap_or_else(|| vec![gid]),
            name,
            home: account.map(|account| account.dir),
        })
    }

    /// Gives up root permanently, and becomes this user.
    pub fn drop_privileges(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        unistd::setuid(self.uid)
    }
}
