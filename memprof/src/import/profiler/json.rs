//! Words the errors of the profiler's JSON.

use anyhow::anyhow;
use serde_json::error::Category;

pub fn explain(error: serde_json::Error) -> anyhow::Error {
    let place = format!("line {}, column {}", error.line(), error.column());
    match error.classify() {
        Category::Io => std::io::Error::from(error).into(),
        Category::Eof => anyhow!("its JSON is cut off at {place}. Export or copy it again"),
        Category::Syntax => anyhow!("its JSON is broken at {place}. Export or copy it again"),
        Category::Data => anyhow!("it is not as PyTorch's profiler writes it: {error}"),
    }
}
