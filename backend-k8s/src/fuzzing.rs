//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use std::time::SystemTime;

use fencelock_core::store::{Name, Namespace, StoreUrl};
use fencelock_core::{Kind, Result};
use fencelock_kit::records::Key;
use futures_util::FutureExt;

use crate::config::Config;
use crate::{election, format};

/// It reads no kubeconfig, since that could be this machine's own.
pub fn read_url(mut url: StoreUrl) -> Result<()> {
    let _ = (url.take("kubeconfig"), url.take("context"));
    let endpoint = url.take("endpoint").unwrap_or("https://127.0.0.1:1".into());
    url.translate("endpoint", "endpoint", &endpoint)?;
    Config::new(url).now_or_never().transpose().map(drop)
}

/// The bytes are a Lease.
pub fn read_stored(bytes: &[u8]) {
    let lease = serde_json::from_slice(bytes).ok().filter(format::is_lease);
    let (Some(lease), Ok(name)) = (lease, Name::new("a")) else {
        return;
    };
    let name = name.with_kind(Kind::Election);
    let now = SystemTime::now();
    if let Ok(queue) = election::queue(&lease, &election::Sightings::default(), now) {
        let text = queue.encode(&name);
        let next = format::lease(
            &Namespace::default(),
            &Key::Queue(name),
            &text,
            Some(&lease),
            now,
        );
        assert!(format::is_lease(&next));
    }
}
