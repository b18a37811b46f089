//! Incidents, staged for real and run through the real binary.

mod delivery;
mod drops;
mod firewall;
mod founding;
mod kubernetes;
mod nat;
mod no_reasons;
mod output;
mod overlay;
mod quiet;
mod resolvers;
mod routing;
mod wireguard;
