//! Where locks live in the tree. All of this is a stored format.

use fencelock_core::store::{Claim, ClaimId, Name, Namespace};
use fencelock_core::{Error, ErrorKind, Result};

/// The data of a lock's node if fencelock made it, and so may remove it once it is empty. A client
/// cannot tell a container from a persistent node in any other way.
pub(crate) const OURS: &[u8] = b"fencelock";

/// What precedes the sequence number. Curator orders a mutex's children by what follows it.
const MARK: &str = "lock-";

/// What a claim's path adds to its lock's: `/`, the id, `-lock-` and the sequence number.
pub(crate) const CLAIM_LEN: usize = 1 + 32 + 1 + MARK.len() + 10;

const MAX_CHROOT_LEN: usize = 512;

/// The paths of one namespace.
pub(crate) struct Keys {
    /// The chroot and the namespace: empty, or starting with `/`.
    root: String,
}

impl Keys {
    pub(crate) fn new(chroot: &str, namespace: &Namespace) -> Result<Self> {
        let chroot = chroot.strip_suffix('/').unwrap_or(chroot);
        let mut root = chroot.to_owned();
        for part in namespace.prefix('/').split('/').filter(|p| !p.is_empty()) {
            root.extend(["/", part]);
        }
        let refused =
            |c: char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
        let fault = if chroot.len() > MAX_CHROOT_LEN {
            format!("the chroot has more than {MAX_CHROOT_LEN} bytes")
        } else if (chroot.split('/').skip(1)).any(|part| matches!(part, "" | "." | "..")) {
            "the chroot has an empty, `.` or `..` part".to_owned()
        } else if let Some(c) = chroot.chars().find(|&c| refused(c)) {
            format!("the chroot has {c:?}, which ZooKeeper allows in no path")
        } else if root.split('/').nth(1) == Some("zookeeper") {
            "/zookeeper belongs to the server; choose another chroot or namespace".to_owned()
        } else {
            return Ok(Self { root });
        };
        Err(Error::new(ErrorKind::InvalidConfig, fault))
    }

    /// The node whose children are the locks.
    pub(crate) fn root(&self) -> &str {
        if self.root.is_empty() {
            "/"
        } else {
            &self.root
        }
    }

    /// The root and the nodes above it, from the top down, without `/`.
    pub(crate) fn ancestry(&self) -> Vec<&str> {
        let ends = self.root.match_indices('/').map(|(index, _)| index);
        let ends = ends.chain([self.root.len()]).filter(|&end| end > 0);
        ends.map(|end| &self.root[..end]).collect()
    }

    /// The node by which a session keeps the root from being reaped. No escaped name has an `@`.
    pub(crate) fn pin(&self, session: i64) -> String {
        format!("{}/@{session:x}", self.root)
    }

    /// The node whose children are the claims on `name`.
    pub(crate) fn lock(&self, name: &Name) -> String {
        match self.reserved().find(|(plain, _)| *plain == name.as_str()) {
            Some((_, stored)) => format!("{}/{stored}", self.root),
            None => format!("{}/{}", self.root, name.escaped()),
        }
    }

    /// The name whose lock is this child of the root, if there is one.
    pub(crate) fn name(&self, child: &str) -> Option<Name> {
        match self.reserved().find(|(a, b)| [*a, *b].contains(&child)) {
            Some((plain, stored)) => Name::new(plain).ok().filter(|_| child == stored),
            None => Name::from_escaped(child),
        }
    }

    /// A claim's path, up to the sequence number that the server appends.
    pub(crate) fn claim(&self, claim: &Claim) -> String {
        format!("{}/{}-{MARK}", self.lock(&claim.name), claim.id)
    }

    /// The plain names that cannot be a child of the root, and what stands for them.
    fn reserved(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let top = self.root.is_empty().then_some(("zookeeper", "%7Aookeeper"));
        [(".", "%2E"), ("..", "%2E%2E")].into_iter().chain(top)
    }
}

/// A path that is only ever created in a transaction that fails.
pub(crate) fn rehearsal(parent: &str) -> String {
    format!("{parent}/@rehearsal")
}

/// Splits a path into its parent and its last part.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The id in the name of a claim that fencelock made.
pub(crate) fn claim_id(child: &str) -> Option<ClaimId> {
    ClaimId::parse(child.split_once("-lock-")?.0)
}

/// The sequence number of a claim, whichever library made it.
fn sequence(child: &str) -> Option<&str> {
    let (_, sequence) = child.rsplit_once(MARK)?;
    (sequence.len() >= 10 && sequence.parse::<i64>().is_ok()).then_some(sequence)
}

/// Whether a claim's number tells its place. The counter has 31 bits: at its end, it gives the last
/// number again and again, or negative ones.
pub(crate) fn is_ordered(child: &str) -> bool {
    let number = sequence(child).and_then(|text| text.parse().ok());
    number.is_some_and(|number: i32| (0..i32::MAX).contains(&number))
}

/// The claims among a lock's children, holder first. Comparing text, as Curator does, makes both
/// libraries agree on the order even when the numbers are negative.
pub(crate) fn queue(mut children: Vec<String>) -> Vec<String> {
    children.retain(|child| sequence(child).is_some());
    children.sort_by_cached_key(|child| sequence(child).map(str::to_owned));
    children
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "000102030405060708090a0b0c0d0e0f";

    fn keys(chroot: &str, namespace: &str) -> Result<Keys> {
        Keys::new(chroot, &Namespace::new(namespace).unwrap())
    }

    #[test]
    fn lock_paths_match_the_stored_format() {
        for (chroot, namespace, name, path) in [
            ("", "fencelock", "order:42", "/fencelock/order:42"),
            (
                "/apps/",
                "/shop/eu",
                "a/b é",
                "/apps/shop/eu/a%2Fb%20%C3%A9",
            ),
            ("", "my shop", "🔒", "/my%20shop/%F0%9F%94%92"),
            ("/", "", "a", "/a"),
            ("", "n", ".", "/n/%2E"),
            ("", "n", "..", "/n/%2E%2E"),
            ("", "n", "...", "/n/..."),
            ("", "n", "%2E", "/n/%252E"),
            ("", "n", "zookeeper", "/n/zookeeper"),
            ("", "", "zookeeper", "/%7Aookeeper"),
        ] {
            let (keys, name) = (keys(chroot, namespace).unwrap(), Name::new(name).unwrap());
            assert_eq!(keys.lock(&name), path);
            assert_eq!(keys.name(split(path).1), Some(name));
        }
    }

    #[test]
    fn claims_and_pins_match_the_stored_format() {
        let keys = keys("", "n").unwrap();
        let claim = Claim::new(Name::new("a").unwrap(), ClaimId::parse(ID).unwrap());
        let path = keys.claim(&claim) + "0000000007";
        assert_eq!(path, format!("/n/a/{ID}-lock-0000000007"));
        assert_eq!(path.len(), "/n/a".len() + CLAIM_LEN);
        assert_eq!(claim_id(split(&path).1), Some(claim.id));
        assert_eq!(keys.pin(0x1f), "/n/@1f");
        assert_eq!(OURS, b"fencelock");
    }

    #[test]
    fn other_children_of_the_root_are_no_names() {
        for child in ["zookeeper", "@1f", "a b", "%41"] {
            assert_eq!(keys("", "").unwrap().name(child), None, "{child}");
        }
    }

    #[test]
    fn ancestry_runs_from_the_top_down() {
        assert_eq!(
            keys("/a", "b/c").unwrap().ancestry(),
            ["/a", "/a/b", "/a/b/c"]
        );
        assert!(keys("", "").unwrap().ancestry().is_empty());
    }

    #[test]
    fn impossible_roots_are_refused() {
        let long = "/a".repeat(257);
        for chroot in ["/a//b", "/..", "/a\n", "/🔒", "/zookeeper/x", &long] {
            let error = keys(chroot, "n").err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{chroot}");
        }
        assert!(keys("", "zookeeper").is_err());
        assert!(keys("/a", "zookeeper").is_ok());
    }

    #[test]
    fn queue_has_every_librarys_claims_in_order_and_nothing_else() {
        let children = [
            "a-lock-0000000010",
            "lock-1",
            "_c_z-lock-0000000002",
            "data",
        ];
        assert_eq!(
            queue(children.map(String::from).into()),
            ["_c_z-lock-0000000002", "a-lock-0000000010"]
        );
    }

    #[test]
    fn numbers_at_the_end_of_the_counter_tell_no_place() {
        assert!(is_ordered("a-lock-0000000000"));
        assert!(is_ordered("a-lock-2147483646"));
        for child in [
            "a-lock-2147483647",
            "a-lock--2147483648",
            "a-lock--000000001",
        ] {
            assert!(!is_ordered(child), "{child}");
        }
    }
}
