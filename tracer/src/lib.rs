//! The stages of dnsdrop. This is a library only so that tests, fuzz targets and the benchmark can
//! reach them: none of it is a public API.

pub mod cli;
pub mod findings;
pub mod netfilter;
pub mod output;
pub mod pods;
pub mod record;
pub mod text;
pub mod tui;
