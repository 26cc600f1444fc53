//! The records that the eBPF programs and the preloaded library write.

use memprof_common::{
    Header, Hit, ModuleStack, Name, NativePage, PythonCode, PythonLineTable, Return, StringArgument,
};

#[derive(Clone, Debug)]
pub enum Record {
    Hit(Hit),
    Return(Return),
    Name(Box<Name>),
    String(Box<StringArgument>),
    PythonStack(Box<ModuleStack>),
    PythonCode(Box<PythonCode>),
    PythonLineTable { header: Header, code: u64, bytes: Vec<u8> },
    NativePage(Box<NativePage>),
}

impl Record {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        fn view<T: bytemuck::Pod>(bytes: &[u8]) -> Option<&T> {
            bytemuck::try_from_bytes(bytes).ok()
        }
        None.or_else(|| view(bytes).copied().map(Self::Hit))
            .or_else(|| view(bytes).copied().map(Self::Return))
            .or_else(|| view(bytes).map(|&name| Self::Name(Box::new(name))))
            .or_else(|| view(bytes).map(|&string| Self::String(Box::new(string))))
            .or_else(|| view(bytes).map(|&stack| Self::PythonStack(Box::new(stack))))
            .or_else(|| view(bytes).map(|&code| Self::PythonCode(Box::new(code))))
            .or_else(|| view(bytes).map(|&page| Self::NativePage(Box::new(page))))
            .or_else(|| {
                let table: &PythonLineTable = view(bytes)?;
                Some(Self::PythonLineTable {
                    header: table.header,
                    code: table.code,
                    bytes: table.bytes.get(..table.size as usize)?.to_vec(),
                })
            })
    }

    /// For a return, the header of the call's entry.
    pub fn header(&self) -> &Header {
        match self {
            Self::Hit(hit) | Self::Return(Return { entry: hit, .. }) => &hit.header,
            Self::Name(name) => &name.header,
            Self::String(string) => &string.header,
            Self::PythonStack(record) => &record.stack.header,
            Self::PythonCode(code) => &code.header,
            Self::PythonLineTable { header, .. } => header,
            Self::NativePage(page) => &page.header,
        }
    }

    pub fn header_mut(&mut self) -> &mut Header {
        match self {
            Self::Hit(hit) | Self::Return(Return { entry: hit, .. }) => &mut hit.header,
            Self::Name(name) => &mut name.header,
            Self::String(string) => &mut string.header,
            Self::PythonStack(record) => &mut record.stack.header,
            Self::PythonCode(code) => &mut code.header,
            Self::PythonLineTable { header, .. } => header,
            Self::NativePage(page) => &mut page.header,
        }
    }

    pub fn time(&self) -> u64 {
        if let Self::Return(record) = self { record.time } else { self.header().time }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable as _, bytes_of};

    use super::*;

    #[test]
    fn a_records_size_gives_its_kind() {
        let parse = Record::parse;
        assert!(matches!(parse(bytes_of(&Hit::zeroed())), Some(Record::Hit(_))));
        assert!(matches!(parse(bytes_of(&Return::zeroed())), Some(Record::Return(_))));
        assert!(matches!(parse(bytes_of(&Name::zeroed())), Some(Record::Name(_))));
        assert!(matches!(parse(bytes_of(&StringArgument::zeroed())), Some(Record::String(_))));
        assert!(matches!(parse(bytes_of(&ModuleStack::zeroed())), Some(Record::PythonStack(_))));
        assert!(matches!(parse(bytes_of(&PythonCode::zeroed())), Some(Record::PythonCode(_))));
        assert!(matches!(parse(bytes_of(&NativePage::zeroed())), Some(Record::NativePage(_))));
        assert!(parse(bytes_of(&Header::zeroed())).is_none());
    }

    #[test]
    fn a_line_table_is_cut_to_its_size_and_dropped_if_that_overruns_the_record() {
        let mut table = PythonLineTable { size: 2, ..PythonLineTable::zeroed() };
        table.bytes[..3].copy_from_slice(&[7, 8, 9]);
        let record = Record::parse(bytes_of(&table));
        assert!(matches!(record, Some(Record::PythonLineTable { bytes, .. }) if bytes == [7, 8]));
        table.size = table.bytes.len() as u64 + 1;
        assert!(Record::parse(bytes_of(&table)).is_none());
    }
}
