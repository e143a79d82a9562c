//! A claim in the server's terms.

use std::sync::Arc;

use fencelock_core::Kind;
use fencelock_core::store::{Claim, ClaimId, Namespace, Share};

use crate::keys::Key;
use crate::slots::Want;

/// A claim, with its name encoded.
#[derive(Clone, Debug)]
pub(crate) struct Lock {
    /// The lock in whose queue the claim waits.
    pub(crate) key: Key,
    pub(crate) claim: ClaimId,
    pub(crate) role: Role,
}

/// What a claim does once it has its key.
#[derive(Clone, Debug)]
pub(crate) enum Role {
    /// Nothing more.
    Mutex,
    /// It publishes this value.
    Leader(Arc<str>),
    /// The key is only the gate to the slots that it wants.
    Sharer(Want),
}

impl Lock {
    pub(crate) fn new(namespace: &Namespace, claim: &Claim) -> Self {
        let role = match claim.name.kind() {
            Kind::Mutex => Role::Mutex,
            Kind::Election => Role::Leader(claim.value.clone().unwrap_or_default()),
            Kind::ReadWrite if claim.share == Share::READ => Role::Sharer(Want::Read),
            Kind::ReadWrite => Role::Sharer(Want::Write),
            _ => Role::Sharer(Want::Permits(claim.share)),
        };
        Self {
            key: Key::new(namespace, &claim.name),
            claim: claim.id,
            role,
        }
    }
}
