//! Whose packet it was: node-local evidence first, then the API server.

pub mod cluster;
