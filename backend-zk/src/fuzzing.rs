//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use std::collections::BTreeSet;

use fencelock_core::store::{Namespace, Settings, Share, StoreUrl};
use fencelock_core::{Kind, Result};

use crate::format::{Paths, claim_node, marked_name};
use crate::queue::Queue;

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::new(url, &Settings::default()).map(drop)
}

/// The bytes are a node's data, or the names of its children on a line each.
pub fn read_stored(bytes: &[u8]) {
    let _ = (claim_node::holder(bytes), claim_node::is_downgraded(bytes));
    let text = String::from_utf8_lossy(bytes);
    let children = BTreeSet::from_iter(text.lines());
    let paths = Paths::new("", &Namespace::default());
    for child in &children {
        let _ = (
            claim_node::id(child),
            claim_node::ordinal(child),
            marked_name(child),
        );
        let _ = paths.as_ref().map(|paths| paths.name(child));
    }
    for kind in [Kind::Mutex, Kind::ReadWrite, Kind::Semaphore] {
        let mut queue = Queue::new(kind, children.iter().map(|&it| it.to_owned()).collect());
        let _ = (queue.load(), queue.room_for(Share::READ));
        queue.downgrade_writer();
        for child in children.iter().take(4) {
            let _ = (queue.standing(child, Share::READ), queue.predecessor(child));
            let _ = queue.remove(child).count();
        }
    }
}
