//! Properties of the stored form of names and namespaces.

use fencelock_core::store::{Name, Namespace};
use proptest::prelude::*;

/// Any text, or text from so few characters that near misses are common.
fn text() -> impl Strategy<Value = String> {
    prop_oneof!["(?s).{1,40}", "[a/:%2Ff. ]{1,5}", "(a|/|%2F|%25|%|:){1,3}"]
}

fn name() -> impl Strategy<Value = Name> {
    text().prop_map(|text| Name::new(&text).unwrap())
}

fn namespace() -> impl Strategy<Value = Namespace> {
    let text = prop_oneof![text(), "/?[a%]{1,2}(/[a%]{1,2})?"];
    text.prop_filter_map("not a namespace", |text| Namespace::new(&text).ok())
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.:-".contains(c)
}

proptest! {
    /// So distinct names stay distinct.
    #[test]
    fn escaped_name_reads_back(name in name()) {
        prop_assert_eq!(Name::from_escaped(&name.escaped()), Some(name));
    }

    #[test]
    fn only_plain_names_are_stored_as_they_are(name in name()) {
        let escaped = name.escaped();
        prop_assert!(escaped.chars().all(|c| is_plain(c) || c == '%'));
        prop_assert_eq!(escaped == name.as_str(), name.as_str().chars().all(is_plain));
    }

    #[test]
    fn stored_text_is_read_only_as_the_name_that_wrote_it(text in text()) {
        if let Some(name) = Name::from_escaped(&text) {
            prop_assert_eq!(name.escaped(), text);
        }
    }

    #[test]
    fn name_is_limited_in_bytes(text in "[aé]{300,380}") {
        prop_assert_eq!(Name::new(&text).is_ok(), text.len() <= Name::MAX_LEN);
    }

    #[test]
    fn key_splits_back_into_its_namespace_and_name(namespace in namespace(), name in name()) {
        let key = |separator| namespace.prefix(separator) + &name.escaped();
        let (flat, path) = (key(':'), key('/'));
        for (prefix, rest) in [flat.split_once(':').unwrap(), path.rsplit_once('/').unwrap()] {
            let prefix = percent_encoding::percent_decode_str(prefix).decode_utf8().unwrap();
            prop_assert_eq!(prefix, namespace.as_str());
            prop_assert_eq!(Name::from_escaped(rest), Some(name.clone()));
        }
    }
}
