//! The stages of dnsdrop. This is a library only so that tests, fuzz targets and the benchmark can
//! reach them: none of it is a public API.

pub mod causes;
pub mod cli;
pub mod demo;
pub mod describe;
pub mod diagnose;
pub mod findings;
pub mod journey;
pub mod kernel;
pub mod kubectl;
pub mod live;
pub mod lookups;
pub mod netfilter;
pub mod node;
pub mod output;
pub mod packet;
pub mod pods;
pub mod record;
pub mod resolver;
pub mod text;
pub mod tui;
pub mod tunnels;
pub mod why;
