//! A C++ object's class and size, from its vtable (the Itanium C++ ABI).

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::binary::arch;
use crate::heap::pages::Pages;
use crate::heap::reference::Kind;

const MAX_BASES: usize = 12;
const MAX_VTABLES: usize = 1 << 18;
/// A virtual destructor's deleting variant is in slot 1, or later if methods are declared before it.
const MAX_DESTRUCTOR_SLOT: u64 = 5;
const MAX_DESTRUCTOR_WORDS: u64 = 1024;
const MAX_OBJECT_BYTES: u64 = 4096;

/// The mangled names of the bases that decide what an object is. The first that it has counts.
const BASES: [(&str, Option<Kind>); 11] = [
    ("N3c1019UndefinedTensorImplE", None),
    ("N3c1010TensorImplE", Some(Kind::Tensor)),
    ("N3c1011StorageImplE", Some(Kind::Storage)),
    ("N5torch8autograd4NodeE", Some(Kind::AutogradNode)),
    ("N5torch8autograd15FunctionPreHookE", Some(Kind::Native)),
    ("N5torch8autograd16FunctionPostHookE", Some(Kind::Native)),
    ("N5torch8autograd22PostAccumulateGradHookE", Some(Kind::Native)),
    ("N5torch8autograd18SavedVariableHooksE", Some(Kind::Native)),
    ("N3c106ivalue6FutureE", Some(Kind::Native)),
    ("N3c106ivalue14PyObjectHolderE", Some(Kind::Native)),
    ("N3c106ivalue6ObjectE", Some(Kind::Native)),
];

#[derive(Debug)]
pub struct Class {
    pub kind: Option<Kind>,
    /// `sizeof`, if the class has a kind and its destructor shows it.
    pub size: Option<u64>,
    /// The mangled names of the class and of its first bases, innermost last.
    names: Vec<String>,
}

pub struct Classes<'a> {
    pub pages: &'a Pages<'a>,
    by_vtable: RefCell<FxHashMap<u64, Option<Rc<Class>>>>,
}

impl Class {
    /// Whether the class or a base has the unqualified `name`.
    pub fn is(&self, name: &str) -> bool {
        let is_named = |it: &String| it.strip_suffix('E').is_some_and(|it| it.ends_with(name));
        self.names.iter().any(is_named)
    }

    /// The name without its namespaces and template arguments.
    pub fn name(&self) -> &str {
        let (mut rest, mut name) = (self.names[0].trim_start_matches(['*', 'N']), "");
        while let Some(start) = rest.find(|c: char| !c.is_ascii_digit())
            && let Ok(length) = rest[..start].parse::<usize>()
            && let Some(parts) = rest[start..].split_at_checked(length)
        {
            (name, rest) = parts;
        }
        name
    }
}

impl<'a> Classes<'a> {
    pub fn new(pages: &'a Pages<'a>) -> Self {
        Self { pages, by_vtable: RefCell::default() }
    }

    pub fn of(&self, object: u64) -> Option<Rc<Class>> {
        let vtable = Some(self.pages.word(object, 0)).filter(|&it| it != 0)?;
        let mut known = self.by_vtable.borrow_mut();
        if known.len() == MAX_VTABLES {
            known.clear();
        }
        known.entry(vtable).or_insert_with(|| self.read(vtable).map(Rc::new)).clone()
    }

    pub fn kind_of(&self, object: u64) -> Option<Kind> {
        self.of(object)?.kind
    }

    /// The word at `offset` in `object`, if it points to an object of `kind`.
    pub fn field(&self, object: u64, offset: u64, kind: Kind) -> Option<u64> {
        Some(self.pages.word(object, offset)).filter(|&it| self.kind_of(it) == Some(kind))
    }

    /// The word before a vtable's first method is the `std::type_info`, whose second is its name.
    fn read(&self, vtable: u64) -> Option<Class> {
        let name =
            |info| Some(self.pages.name(self.pages.word(info, 8))).filter(|it| is_mangled(it));
        // A class with one base has it in the third word. One with several has flags there.
        let first_base = |&info: &u64| {
            [16, 24].into_iter().map(|at| self.pages.word(info, at)).find(|&it| name(it).is_some())
        };
        let has_bases = |info| {
            let own_info = self.pages.word(self.pages.word(info, 0).wrapping_sub(8), 0);
            !self.pages.name(self.pages.word(own_info, 8)).ends_with("17__class_type_infoE")
        };
        let next = |info: &u64| first_base(info).filter(|_| has_bases(*info));
        let infos = std::iter::successors(Some(self.pages.word(vtable.wrapping_sub(8), 0)), next);
        let names: Vec<_> = infos.take(MAX_BASES).map_while(name).collect();
        names.first()?;
        let kind =
            BASES.iter().find(|(base, _)| names.iter().any(|it| it == base)).and_then(|it| it.1);
        Some(Class { kind, size: kind.and_then(|_| self.deleted_size(vtable)), names })
    }

    /// malloc's own headers would not do: they differ by allocator, and `make_shared` hides them.
    fn deleted_size(&self, vtable: u64) -> Option<u64> {
        (1..=MAX_DESTRUCTOR_SLOT).find_map(|slot| {
            let function = self.pages.word(vtable, slot * 8);
            let words = self.pages.words(function & !7, MAX_DESTRUCTOR_WORDS);
            let code = &bytemuck::cast_slice(&words)[function as usize % 8..];
            arch::deleted_size(code).filter(|size| (8..=MAX_OBJECT_BYTES).contains(size))
        })
    }
}

fn is_mangled(name: &str) -> bool {
    let name = name.trim_start_matches('*');
    name.len() > 2
        && name.starts_with(|c: char| matches!(c, 'N' | 'S' | 'Z' | '1'..='9'))
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
