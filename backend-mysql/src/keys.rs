//! The names that `GET_LOCK` is given. This is a stored format.

use std::fmt;
use std::sync::Arc;

use fencelock_core::store::{ClaimId, Name, Namespace};
use sha2::{Digest, Sha256};

/// MySQL's limit. MariaDB allows more, but both get the same keys.
const MAX_LEN: usize = 64;

/// The name of a lock on the server. It displays as a quoted SQL literal.
///
/// Several statements in one flight cannot have bound parameters, so this is the only form in
/// which a user's text reaches SQL, and it has nothing but `a-z 0-9 _ . : - #`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(Arc<str>);

impl Key {
    /// `namespace:name` if that is short and plain, and otherwise `#` and most of its SHA-256.
    /// Capitals are not plain here, because MySQL ignores letter case.
    pub(crate) fn new(namespace: &Namespace, name: &Name) -> Self {
        let text = match namespace.as_str() {
            "" => name.as_str().to_owned(),
            namespace => format!("{namespace}:{}", name.as_str()),
        };
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'.' | b':' | b'-');
        if text.len() <= MAX_LEN && text.bytes().all(is_plain) {
            return Self(text.into());
        }
        let mut hashed = format!("#{:x}", Sha256::digest(text));
        hashed.truncate(MAX_LEN);
        Self(hashed.into())
    }

    /// A fresh key for a connection to hold all its life, by which others find it. Its id would
    /// not do: after a restart, the server gives that to someone else.
    pub(crate) fn marker() -> Self {
        Self(format!("#session:{}", ClaimId::random()).into())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(namespace: &str, name: &str) -> String {
        let namespace = Namespace::new(namespace).unwrap();
        Key::new(&namespace, &Name::new(name).unwrap())
            .0
            .to_string()
    }

    #[test]
    fn short_plain_names_are_stored_as_they_are() {
        assert_eq!(key("shop", "order:42_a.b-c"), "shop:order:42_a.b-c");
        assert_eq!(key("", "order:42"), "order:42");
        assert_eq!(key("", &"n".repeat(64)), "n".repeat(64));
    }

    #[test]
    fn other_names_match_the_stored_hashes() {
        let hashed = |namespace, name, hash| assert_eq!(key(namespace, name), format!("#{hash}"));
        let long = "n".repeat(60);
        hashed(
            "shop",
            "Order",
            "1c56e7d009e5fb6b393dc68aa3e22b25128e591153957563452591db08d46b8",
        );
        hashed(
            "shop",
            &long,
            "1e19177b27fd7750ac53050fb68cc70b79748eab76f62f948a4959fe17b14b3",
        );
        hashed(
            "shop/eu",
            "a",
            "3cbf1494fd120e02ee68efc252d386db2f84438afc25725d55bc8950c2439aa",
        );
        hashed(
            "",
            "it's",
            "24ceef1cb6b0cbc0b3321021318245760500d1b1e9411a091929268ad1491c9",
        );
        hashed(
            "",
            "a\0🔒",
            "3b4f3349e320b6003940285df5723bb940848efab18f2393d083532d8abe4aa",
        );
        hashed(
            "",
            "#a",
            "302d59c4f9e75750166105ea1d8b36730ed611cbb4312c01aee763d25ee3923",
        );
    }
}
