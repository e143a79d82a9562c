//! Which record is meant, and a name for it that any server accepts. This is a stored format.

use fencelock_core::store::{Name, Namespace};
use sha2::{Digest, Sha256};

/// One record of a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A name's [`Queue`](super::Queue).
    Queue(Name),
    /// The renewals of that name's holders, while others are in its queue.
    Extensions(Name),
    /// The record of a switch of stores.
    Switch,
}

impl Key {
    /// At most 63 lower-case letters, digits and hyphens: the start of the name for people to read,
    /// and a hash that tells it from all others, also in other namespaces.
    pub fn slug(&self, namespace: &Namespace) -> String {
        let (role, name) = match self {
            Self::Queue(name) => ("queue", Some(name)),
            Self::Extensions(name) => ("extensions", Some(name)),
            Self::Switch => ("switch", None),
        };
        let escaped = name.map(Name::escaped).unwrap_or_default();
        slug(
            name.map_or(role, Name::as_str),
            &format!("{role} {} {escaped}", namespace.prefix(':')),
        )
    }

    /// The same for a namespace.
    pub fn namespace_slug(namespace: &Namespace) -> String {
        slug(
            namespace.as_str(),
            &format!("namespace {}", namespace.prefix(':')),
        )
    }
}

fn slug(readable: &str, exact: &str) -> String {
    let words = readable
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let stem = format!(
        "{:.30}",
        Vec::from_iter(words).join("-").to_ascii_lowercase()
    );
    let hash: String = Sha256::digest(exact)[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("{}-{hash}", stem.trim_end_matches('-'))
        .trim_start_matches('-')
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slug_matches_the_stored_format() {
        let slug = |name| Key::Queue(Name::new(name).unwrap()).slug(&Namespace::default());
        // The hash is that of `queue fencelock: Order:42`.
        assert_eq!(
            slug("Order:42"),
            "order-42-82af01fdae993af6a03793a324dd4d92"
        );
        assert_eq!(slug("🔒").len(), 32);
        assert_eq!(slug(&"n".repeat(512)).len(), 63);
        // The hash is that of `namespace fencelock:`.
        assert_eq!(
            Key::namespace_slug(&Namespace::default()),
            "fencelock-b0dc8706f74a26a1b7be376dc020c1bf"
        );
    }
}
