//! What a claim's key holds. This is a stored format.
//!
//! For a mutex it is the holder, which is one line of JSON. The other kinds put the share and a
//! space before that, and a candidate adds a newline and its value.

use std::borrow::Cow;

use fencelock_core::store::{Claim, Share};
use fencelock_core::{Holder, Kind};

pub(crate) fn encode<'a>(claim: &Claim, holder: &'a str) -> Cow<'a, str> {
    match (claim.name.kind(), &claim.value) {
        (Kind::Mutex, _) => holder.into(),
        (_, None) => format!("{} {holder}", claim.share).into(),
        (_, Some(value)) => format!("{} {holder}\n{value}", claim.share).into(),
    }
}

/// Readers' values, and no others, sort between these two. So the server can tell them apart.
pub(crate) fn reader_bounds() -> (String, String) {
    (format!("{} ", Share::READ), format!("{}!", Share::READ))
}

pub(crate) fn share(stored: &[u8]) -> Option<Share> {
    Share::parse(str::from_utf8(split(stored, b' ')?.0).ok()?)
}

/// The claim's process and, for a candidate, its value.
pub(crate) fn details(kind: Kind, stored: &[u8]) -> (Option<Holder>, Option<String>) {
    if kind == Kind::Mutex {
        return (Holder::decode(stored), None);
    }
    let rest = split(stored, b' ').map_or(&[][..], |(_, rest)| rest);
    match split(rest, b'\n').filter(|_| kind == Kind::Election) {
        Some((holder, value)) => (Holder::decode(holder), String::from_utf8(value.into()).ok()),
        None => (Holder::decode(rest), None),
    }
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = bytes.splitn(2, |&byte| byte == separator);
    parts.next().zip(parts.next())
}

#[cfg(test)]
mod tests {
    use fencelock_core::store::{ClaimId, Name};

    use super::*;

    const HOLDER: &str = r#"{"host":"web-1","pid":42,"label":"a b"}"#;

    #[test]
    fn values_match_the_stored_format() {
        let permits = Share::new(2, 5).unwrap();
        for (kind, taken, value, before, after) in [
            (Kind::Mutex, Share::SOLE, None, "", ""),
            (Kind::ReadWrite, Share::READ, None, "1/4294967295 ", ""),
            (
                Kind::ReadWrite,
                Share::WRITE,
                None,
                "4294967295/4294967295 ",
                "",
            ),
            (Kind::Semaphore, permits, None, "2/5 ", ""),
            (Kind::Election, Share::SOLE, Some(""), "1/1 ", "\n"),
            (
                Kind::Election,
                Share::SOLE,
                Some("é \n\0\""),
                "1/1 ",
                "\né \n\0\"",
            ),
        ] {
            let name = Name::new("a").unwrap().with_kind(kind);
            let mut claim = Claim::new(name, ClaimId::random());
            (claim.share, claim.value) = (taken, value.map(Into::into));
            let stored = encode(&claim, HOLDER);
            assert_eq!(stored, format!("{before}{HOLDER}{after}"));
            let (holder, read) = details(kind, stored.as_bytes());
            assert_eq!(holder.unwrap().encode(), HOLDER);
            assert_eq!(read.as_deref(), value);
            assert_eq!(
                share(stored.as_bytes()),
                (kind != Kind::Mutex).then_some(taken)
            );
        }
    }

    #[test]
    fn bounds_hold_what_is_read_as_a_reader_and_nothing_else() {
        let (above, below) = reader_bounds();
        for stored in [
            "1/4294967295 {}",
            "1/4294967295",
            "1/4294967295\n{}",
            "1/42949672950 {}",
            "1/429496729 {}",
            "4294967295/4294967295 {}",
            "",
        ] {
            let is_reader = share(stored.as_bytes()) == Some(Share::READ);
            assert_eq!(&*above < stored && stored < &*below, is_reader, "{stored}");
        }
    }
}
