//! Incidents, staged for real and run through the real binary.

mod drops;
mod firewall;
mod founding;
mod kubernetes;
mod output;
mod overlay;
mod quiet;
