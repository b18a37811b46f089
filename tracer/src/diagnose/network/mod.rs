//! The network step: the link that was to carry it, and all beyond.

mod beyond;
mod delivery;
mod links;
mod mtu;
mod neighbours;
mod queues;

use super::{Check, route};
use crate::record::Cause;

pub static CHECKS: &[Check] = &[
    (Cause::MtuExceeded, mtu::exceeded),
    (Cause::MtuExceeded, links::too_big),
    (Cause::NeighbourTableFull, neighbours::table_full),
    (Cause::NeighbourUnreachable, neighbours::unreachable),
    // A link with no carrier drops by its queue.
    (Cause::LinkDown, links::down),
    (Cause::QueueFull, queues::full),
    (Cause::BadChecksum, delivery::bad_checksum),
    (Cause::FragmentLost, delivery::fragment_lost),
    (Cause::NoRoute, route::reported),
    (Cause::TtlExpired, route::forwarding::loop_reported),
    (Cause::TcpRefused, beyond::reset),
    (Cause::LostBeyondNode, beyond::prohibited),
    (Cause::LostBeyondNode, beyond::reply_lost),
    (Cause::LostBeyondNode, beyond::lost),
];

pub use neighbours::found_no_neighbour;
