//! Records and findings as text, files and metrics.

pub mod csv;
pub mod files;
pub mod outlet;
pub mod pcap;
pub mod phrases;
pub mod status;
pub mod text;
