//! The NAT step: no backend, an old backend, or no translation where there should have been one.

mod masquerade;
mod no_endpoints;
mod services;

use super::Check;
use crate::record::Cause;

/// The destination is rewritten before routing.
pub static OF_DESTINATION: &[Check] = &[
    (Cause::ServiceNoEndpoints, no_endpoints::recognise),
    (Cause::ReplyWrongSource, services::reply_wrong_source),
    (Cause::StaleConntrack, services::stale_conntrack),
    (Cause::ServiceNotTranslated, services::not_translated),
];

/// The source is rewritten last.
pub static OF_SOURCE: &[Check] = &[(Cause::MissingMasquerade, masquerade::missing)];

pub use services::note_former_endpoint;
