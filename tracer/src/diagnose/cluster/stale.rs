//! Checks where NAT sent a packet against its Service's live endpoints.

use std::net::IpAddr;

use super::{add_evidence, add_sentence, some_of};
use crate::pods::cluster::View;
use crate::record::{Confidence, Event, Service};

struct Translation {
    service: Service,
    backend: IpAddr,
    endpoints: Vec<IpAddr>,
}

impl Translation {
    fn of(event: &Event, cluster: &View) -> Option<Self> {
        let backend = event.dst.filter(|_| !event.is_dropped_reply())?;
        event.original.filter(|original| original.dst != backend)?;
        Some(Self {
            service: event.service.clone()?,
            backend,
            endpoints: cluster.backends(event).filter(|b| b.current)?.endpoints,
        })
    }

    fn is_live(&self) -> bool {
        self.endpoints.contains(&self.backend)
    }

    fn add_to(&self, event: &mut Event) {
        let Self {
            service, backend, ..
        } = self;
        let endpoints = some_of(&self.endpoints);
        add_sentence(
            event,
            &if self.is_live() {
                format!(
                    "But the API server still lists {backend} as an endpoint of {service}, so that pod or its node may have died unnoticed."
                )
            } else {
                format!(
                    "The API server does not list {backend} among the endpoints of {service} ({endpoints})."
                )
            },
        );
        add_evidence(event, "endpoints", endpoints);
    }
}

pub fn check_endpoints(event: &mut Event, cluster: &View) -> Option<()> {
    let translation = Translation::of(event, cluster)?;
    translation.add_to(event);
    event.confidence = Some(if translation.is_live() {
        Confidence::Likely
    } else {
        Confidence::Confirmed
    });
    Some(())
}

/// The cause stays: the API server cannot tell a stale conntrack entry from stale rules.
pub fn note_former_endpoint(event: &mut Event, cluster: &View) -> Option<()> {
    let translation = Translation::of(event, cluster).filter(|t| !t.is_live())?;
    translation.add_to(event);
    add_sentence(
        event,
        "This node's proxy rules or conntrack entries may be out of date.",
    );
    Some(())
}
