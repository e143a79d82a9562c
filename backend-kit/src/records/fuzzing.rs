//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::Holder;
use fencelock_core::store::{Claim, ClaimId, Name};

use super::leases::Extensions;
use super::plan::{Author, Edit, Plan, View, plan};
use super::queue::{Queue, decode};

/// The bytes are a record. A queue is also changed, and must then be read back the same.
pub fn read_stored(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = decode::<Extensions>(&text).map(|(_, it)| it.with(&[ClaimId::random()], 2, 1));
    let (Ok(queue), Ok(name)) = (Queue::decode(&text), Name::new("a")) else {
        return;
    };
    let first = queue
        .claims
        .first()
        .map_or_else(ClaimId::random, |entry| entry.id);
    let new = || Claim::new(name.clone(), ClaimId::random());
    let edits = [
        Edit::Renew(first),
        Edit::RaiseMark(Some(first), 1),
        Edit::Try(new()),
        Edit::Release(first),
        Edit::Enqueue(new()),
    ];
    let Some(holder) = Holder::decode(br#"{"host":"a","pid":1}"#) else {
        unreachable!("this is the stored format of a holder");
    };
    let author = Author {
        holder: &holder,
        ttl: 1000,
        latest_server_time: 2000,
        wall_time: 2000,
    };
    let mut view = View::new(queue, Some(1000));
    view.has_extensions = true;
    if let Plan::Write(next, _) = plan(&view, &edits, &author) {
        assert_eq!(Queue::decode(&next.encode(&name)).ok(), Some(next));
    }
}
