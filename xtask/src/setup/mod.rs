//! Installs what a job lacks. Each function returns at once when its tools are already there.

pub mod apt;
pub mod conda;
pub mod rust;
