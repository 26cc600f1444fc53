//! Former names in [`crate::view`].

#[deprecated = "renamed to `peak_and_average`"]
pub fn basics(summary: &crate::analysis::Summary) -> String {
    crate::view::peak_and_average(summary)
}

#[cfg(target_os = "linux")]
impl crate::view::StatusLine {
    #[doc(hidden)]
    #[deprecated = "use `show`, and only from the terminal's foreground process group"]
    pub fn draw(&mut self, text: &str) {
        if nix::unistd::tcgetpgrp(std::io::stderr()) == Ok(nix::unistd::getpgrp()) {
            self.show(text);
        }
    }
}

pub(crate) mod top {
    #[deprecated = "renamed to `ScreenData`"]
    pub type Scene<'a> = crate::view::top::ScreenData<'a>;
}
