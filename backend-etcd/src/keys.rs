//! Where claims are kept. This is a stored format.
//!
//! A claim is the key `namespace/name/id`. An escaped name has no `/`, so no queue lies inside
//! another. Go's `concurrency.Mutex` puts its keys under the same prefix and, like us, gives the
//! lock to the lowest create revision there.

use fencelock_core::store::{Claim, ClaimId, Name, Namespace};

/// The keys of one namespace.
pub(crate) struct Keys {
    root: String,
}

/// What made a key that is a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Maker {
    Fencelock(ClaimId),
    /// Go's mutex, and so `etcdctl lock` and the Lock RPC. They name the key after its lease.
    Etcd,
}

impl Keys {
    pub(crate) fn new(namespace: &Namespace) -> Self {
        let root = namespace.prefix('/');
        Self { root }
    }

    /// The prefix of every claim on `name`.
    pub(crate) fn queue(&self, name: &Name) -> String {
        format!("{}{}/", self.root, name.escaped())
    }

    pub(crate) fn claim(&self, claim: &Claim) -> String {
        format!("{}{}/{}", self.root, claim.name.escaped(), claim.id)
    }

    /// A key that is never written, for a read whose answer does not matter.
    pub(crate) fn unused(&self) -> String {
        format!("{}%", self.root)
    }

    /// The first key of the namespace, and the first one after it.
    pub(crate) fn range(&self) -> (Vec<u8>, Vec<u8>) {
        match self.root.strip_suffix('/') {
            Some(stem) => (self.root.clone().into(), format!("{stem}0").into()),
            // To etcd, a range that ends at NUL has no end.
            None => (vec![0], vec![0]),
        }
    }

    /// Reads a key that has this lease. `None` means that it is not a lock of this namespace.
    pub(crate) fn parse(&self, key: &[u8], lease: i64) -> Option<(Name, Maker)> {
        let path = str::from_utf8(key).ok()?.strip_prefix(&self.root)?;
        let (name, last) = path.split_once('/').filter(|_| lease != 0)?;
        let maker = match ClaimId::parse(last) {
            Some(id) => Maker::Fencelock(id),
            None if last == format!("{lease:x}") => Maker::Etcd,
            None => return None,
        };
        Some((Name::from_escaped(name)?, maker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "000102030405060708090a0b0c0d0e0f";

    fn keys(namespace: &str) -> Keys {
        Keys::new(&Namespace::new(namespace).unwrap())
    }

    #[test]
    fn keys_match_the_stored_format() {
        for (namespace, name, queue) in [
            ("fencelock", "order:42", "fencelock/order:42/"),
            ("", "Job_1.a-b", "Job_1.a-b/"),
            ("/locks/eu", "a", "/locks/eu/a/"),
            ("my shop", "a/é%\0", "my%20shop/a%2F%C3%A9%25%00/"),
        ] {
            let keys = keys(namespace);
            let claim = Claim::new(Name::new(name).unwrap(), ClaimId::parse(ID).unwrap());
            assert_eq!(keys.queue(&claim.name), queue);
            let key = keys.claim(&claim);
            assert_eq!(key, format!("{queue}{ID}"));
            let parsed = keys.parse(key.as_bytes(), 1);
            assert_eq!(parsed, Some((claim.name, Maker::Fencelock(claim.id))));
        }
    }

    #[test]
    fn key_named_after_its_lease_is_a_lock_of_etcds_own() {
        let parsed = keys("").parse(b"job/694d7a3c", 0x694d_7a3c);
        assert_eq!(parsed, Some((Name::new("job").unwrap(), Maker::Etcd)));
    }

    #[test]
    fn other_data_is_no_lock() {
        for (key, lease) in [
            (format!("app/a/{ID}"), 0),
            ("app/a/0".to_owned(), 0),
            ("app/a/beef".to_owned(), 1),
            (format!("app/a/b/{ID}"), 1),
            (format!("app/a b/{ID}"), 1),
            (format!("app//{ID}"), 1),
            (format!("apps/a/{ID}"), 1),
        ] {
            assert_eq!(keys("app").parse(key.as_bytes(), lease), None, "{key}");
        }
    }

    #[test]
    fn range_covers_the_namespace_alone() {
        assert_eq!(keys("app").range(), (b"app/".to_vec(), b"app0".to_vec()));
        assert_eq!(keys("").range(), (vec![0], vec![0]));
    }
}
