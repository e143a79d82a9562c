use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::error::{Error, ErrorKind, Result};

/// A password, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Wraps a password.
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    /// The password itself, for the client that sends it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// One server in a [`StoreUrl`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Host {
    /// A lower-case host name or an IP address, without brackets.
    pub name: String,
    /// The port, if the URL gave one.
    pub port: Option<u16>,
}

impl Host {
    /// `host:port`, with brackets around an IPv6 address.
    pub fn address(&self, default_port: u16) -> String {
        let port = Some(self.port.unwrap_or(default_port));
        let name = self.name.clone();
        Self { name, port }.to_string()
    }

    fn parse(text: &str) -> Result<Self> {
        // The text is never repeated: with its `@` missing, it would be a user and a password.
        let (name, port) = match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((address, port))) if address.parse::<Ipv6Addr>().is_ok() => (address, port),
            Some(_) => return Err(invalid("the store URL has a bad IPv6 address")),
            None if text.parse::<Ipv6Addr>().is_ok() || text.matches(':').count() > 1 => {
                return Err(invalid(
                    "a host in the store URL has several colons; write IPv6 as [::1]:port",
                ));
            }
            None => {
                let (name, port) = text.split_at(text.find(':').unwrap_or(text.len()));
                let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
                if name.is_empty() || !name.chars().all(allowed) {
                    return Err(invalid(
                        "a host in the store URL is empty, or has more than letters, digits and -._",
                    ));
                }
                (name, port)
            }
        };
        let port = match port.strip_prefix(':').map(str::parse) {
            None if port.is_empty() => None,
            Some(Ok(port @ 1..)) => Some(port),
            _ => {
                return Err(invalid(
                    "a port in the store URL is not a number from 1 to 65535",
                ));
            }
        };
        let name = name.to_ascii_lowercase();
        Ok(Self { name, port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]", self.name)?;
        } else {
            f.write_str(&self.name)?;
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// A store's address: `scheme://[user[:password]@]host[:port][,host...][/path][?key=value&...]`.
///
/// Unlike a web URL it may list several hosts, and its password may hold any character: it ends
/// at the last `@`. `%XX` is decoded everywhere but in a host. `Display` and `Debug` show the
/// scheme, the hosts and the path, and nothing else.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreUrl {
    /// The scheme, in lower case.
    pub scheme: String,
    /// The user, unless it is empty.
    pub user: Option<String>,
    /// The password, unless it is empty.
    pub password: Option<Secret>,
    /// The servers, of which there may be none.
    pub hosts: Vec<Host>,
    /// Empty, or starting with `/`.
    pub path: String,
    parameters: Vec<(String, String)>,
    /// The keys that were asked for, which are the valid choices for one that was not.
    known: Vec<&'static str>,
}

impl StoreUrl {
    /// Removes a parameter and returns its value. Asking for a key makes it a valid choice in
    /// the error from [`finish`](Self::finish).
    pub fn take(&mut self, key: &'static str) -> Option<String> {
        self.known.push(key);
        let index = self.parameters.iter().position(|(name, _)| name == key)?;
        Some(self.parameters.remove(index).1)
    }

    /// Like [`take`](Self::take), and parses the value.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`], naming the key, if the value does not parse.
    pub fn take_parsed<T>(&mut self, key: &'static str) -> Result<Option<T>>
    where
        T: FromStr<Err: fmt::Display>,
    {
        let parsed = self.take(key).map(|value| value.parse()).transpose();
        parsed.map_err(|error| invalid(format!("URL parameter `{key}`: {error}")))
    }

    /// Checks that every parameter has been taken.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`], naming the unknown parameter and the valid ones.
    pub fn finish(&self) -> Result<()> {
        let Some((key, _)) = self.parameters.first() else {
            return Ok(());
        };
        let valid = match self.known.as_slice() {
            [] => "it takes none".to_owned(),
            known => format!("the valid ones are {}", known.join(", ")),
        };
        Err(invalid(format!(
            "unknown URL parameter `{key}` for {}://; {valid}",
            self.scheme
        )))
    }
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
        let (scheme, rest) = text
            .trim()
            .split_once("://")
            .filter(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(in_scheme))
            .ok_or_else(|| invalid("a store URL starts with a scheme, as in redis://host"))?;
        let (credentials, rest) = split_credentials(rest)?;
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let hosts = match hosts.trim() {
            "" => Vec::new(),
            hosts => (hosts.split(',').map(str::trim).map(Host::parse)).collect::<Result<_>>()?,
        };
        let given = |text: String| (!text.is_empty()).then_some(text);
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: given(decode(user, "user")?),
            password: given(decode(password, "password")?).map(Secret),
            hosts,
            path: decode(path, "path")?,
            parameters: parse_query(query)?,
            known: Vec::new(),
        })
    }
}

/// Splits what follows `://` at the `@` that ends the password.
fn split_credentials(text: &str) -> Result<(&str, &str)> {
    let split = text.rsplit_once('@').filter(|_| !text.starts_with('/'));
    let Some((credentials, rest)) = split else {
        return Ok(("", text));
    };
    let is_key =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    let query = credentials.split_once('?').map_or("", |(_, query)| query);
    let mut pairs = query.split(['?', '&']).filter_map(|p| p.split_once('='));
    let could_be_query = pairs.any(|(key, _)| is_key(key.trim()));
    if could_be_query {
        return Err(invalid(
            "the store URL can be read in two ways; write an `@` in a parameter as %40, \
             and a `?` in a password as %3F",
        ));
    }
    Ok((credentials, rest))
}

fn parse_query(query: &str) -> Result<Vec<(String, String)>> {
    let mut parameters: Vec<(String, String)> = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .ok_or_else(|| invalid("a URL parameter has no `=`; write key=value"))?;
        let key = decode(key.trim(), "query")?;
        if parameters.iter().any(|(earlier, _)| *earlier == key) {
            return Err(invalid(format!("URL parameter `{key}` is given twice")));
        }
        parameters.push((key, decode(value.trim(), "query")?));
    }
    Ok(parameters)
}

fn decode(text: &str, part: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8().map_err(|_| {
        invalid(format!(
            "the {part} in the store URL is not UTF-8 once decoded; write a `%` as %25"
        ))
    })?;
    Ok(decoded.into_owned())
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}://{}{}", self.scheme, hosts.join(","), self.path)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoreUrl({:?})", self.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> StoreUrl {
        text.parse().unwrap()
    }

    #[test]
    fn reads_several_hosts_with_and_without_ports() {
        let url = url(" ETCD://A.example:1, [::1] ,[fe80::2]:3/x%20y ");
        let addresses: Vec<_> = url.hosts.iter().map(|host| host.address(9)).collect();
        assert_eq!(addresses, ["a.example:1", "[::1]:9", "[fe80::2]:3"]);
        assert_eq!((&*url.scheme, &*url.path), ("etcd", "/x y"));
    }

    #[test]
    fn password_may_hold_any_character_and_is_never_shown() {
        for password in ["p@ss", "12/34", "a#b?c", "a:b", "100%", "p w&x=y", "[é]"] {
            let url = url(&format!("mysql://me:{password}@db/app?ttl=1"));
            assert_eq!(url.password.as_ref().unwrap().expose(), password);
            assert_eq!(url.user.as_deref(), Some("me"));
            assert_eq!(format!("{url:?}"), r#"StoreUrl("mysql://db/app")"#);
        }
    }

    #[test]
    fn file_path_may_hold_an_at_sign() {
        assert_eq!(url("file:///home/a@b").path, "/home/a@b");
    }

    #[test]
    fn bad_urls_are_refused_without_repeating_them() {
        for (text, cause) in [
            ("hunter2", "starts with a scheme"),
            ("me:hunter2@db://x", "starts with a scheme"),
            ("redis://me:hunter2", "port"),
            ("redis://db:0", "port"),
            ("redis://::1", "IPv6"),
            ("redis://[hunter2]", "IPv6"),
            ("redis://a,,b", "empty"),
            ("redis://db?hunter2", "key=value"),
            ("redis://db?a=1&a=2", "twice"),
            ("redis://:hunter2?x=y@db", "two ways"),
            ("redis://:hunter2%FF@db", "%25"),
        ] {
            let message = text.parse::<StoreUrl>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
            assert!(!message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn unknown_parameter_is_named_beside_the_valid_ones() {
        let mut url = url("redis://db?tll=5&label=x");
        assert_eq!(url.take("ttl"), None);
        assert_eq!(url.take("label").as_deref(), Some("x"));
        assert_eq!(
            url.finish().unwrap_err().cause(),
            "unknown URL parameter `tll` for redis://; the valid ones are ttl, label"
        );
    }
}
