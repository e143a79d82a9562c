//! Properties of the store URL's parser.

use fencelock_core::store::{Secret, StoreUrl};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

const NOISE: &str = "([a1:/@?&=%,#. é\\[\\]]|%FF|%40|::1|://){0,8}";

fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn host() -> impl Strategy<Value = String> {
    let v6 = any::<std::net::Ipv6Addr>().prop_map(|address| format!("[{address}]"));
    let name = prop_oneof!["[a-z0-9][a-z0-9._-]{0,8}", v6];
    (name, option::of(1..=u16::MAX)).prop_map(|(name, port)| match port {
        Some(port) => format!("{name}:{port}"),
        None => name,
    })
}

/// All that a program could print after reading this URL.
fn shown(text: &str) -> String {
    match text.parse::<StoreUrl>() {
        Ok(url) => format!("{url} {url:?} {:?} {:?}", url.password, url.finish()),
        Err(error) => format!("{error} {error:?} {}", error.cause()),
    }
}

proptest! {
    #[test]
    fn every_part_reads_back(
        scheme in "[a-z][a-z+]{0,8}",
        [user, password, path, label] in ["(?s).{1,12}"; 4],
        hosts in vec(host(), 0..4),
    ) {
        let hosts = hosts.join(",");
        let [u, p, d, l] = [&user, &password, &path, &label].map(|part| encode(part));
        let mut url: StoreUrl = format!("{scheme}://{u}:{p}@{hosts}/{d}?label={l}").parse()?;
        prop_assert_eq!(url.to_string(), format!("{scheme}://{hosts}/{path}"));
        prop_assert_eq!(url.take("label"), Some(label));
        prop_assert!(url.finish().is_ok());
        prop_assert_eq!((url.user, url.password), (Some(user), Some(Secret::new(password))));
    }

    #[test]
    fn raw_password_is_read_whole_unless_it_looks_like_a_query(password in "[a1:/@?&=#, é]{1,12}") {
        match format!("redis://me:{password}@db/0").parse::<StoreUrl>() {
            Ok(url) => prop_assert_eq!(url.password, Some(Secret::new(password))),
            Err(_) => prop_assert!(password.contains('?') && password.contains('=')),
        }
    }

    #[test]
    fn at_sign_in_a_parameter_never_names_another_host(gap in "[ &]{0,2}", pad in " ?") {
        let text = format!("redis://db?{gap}label{pad}=me@elsewhere");
        prop_assert!(text.parse::<StoreUrl>().is_err());
    }

    #[test]
    fn password_is_never_shown([user, before, after, rest] in [NOISE; 4]) {
        // After a leading slash, all is a path.
        let shown = shown(&format!("redis://u{user}:{before}hunter2{after}@{rest}"));
        prop_assert!(!shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn any_text_is_a_url_or_a_printable_error(start in "(redis://)?", a in NOISE, b in "(?s).{0,6}") {
        if let Err(error) = format!("{start}{a}{b}{a}").parse::<StoreUrl>() {
            prop_assert_eq!(error.kind(), fencelock_core::ErrorKind::InvalidConfig);
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
