//! [`Config`]: which store to use and how, from a URL, a file, the environment or serde.
//!
//! Every source gives its keys as text to `builder`, which parses them and makes an `endpoint` for
//! the store and one for the mirror. `origin` remembers files and lines for later errors.

mod builder;
mod connect;
mod credentials;
mod deserialize;
mod duration;
mod endpoint;
mod file;
mod key;
mod offsets;
mod origin;
mod text_file;
mod variables;

use std::fmt;
use std::path::Path;
use std::time::Duration;

#[cfg(doc)]
use fencelock_core::ErrorKind;
use fencelock_core::store::{Credentials, Namespace, Settings, StoreUrl};
use fencelock_core::{Error, Result, Store};

use self::builder::ConfigBuilder;
pub use self::credentials::BoxError;
pub use self::duration::parse_duration;
use self::endpoint::Endpoint;
use self::key::Key;
pub use self::offsets::TokenOffsets;
use self::origin::Origin;
use crate::invalid;
use crate::schemes::Schemes;

/// Which store to use, and how.
///
/// ```toml
/// store = "etcd://10.0.0.1:2379,10.0.0.2:2379"   # the only required key
/// namespace = "shop"                              # default "fencelock"; "" for none
/// ttl = "30s"                                     # the default
/// request_timeout = "5s"                          # the default
/// label = "checkout"                              # shown by status, beside host and pid
/// password_file = "/run/secrets/etcd"             # instead of a password in the URL
/// mirror = "redis://10.0.0.3"                     # lock here too, while switching stores
/// token_offset = 0                                # added to every token
/// ```
///
/// Every key but `store` also works as a parameter of the store's URL. In a file, `${VAR}` stands
/// for an environment variable.
///
/// It implements [`serde::Deserialize`], from such a table or from a URL, so it nests in an
/// application's own configuration. Its `Debug` output holds no password.
#[derive(Clone)]
pub struct Config {
    store: Endpoint,
    mirror: Option<Endpoint>,
    origin: Origin,
    schemes: Schemes,
    watchdog_thread: bool,
    logs_risks: bool,
}

impl Config {
    /// The configuration that a store URL and its parameters give.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`] with the cause. The scheme, and the parameters that belong to
    /// the store, are checked by [`connect`](Self::connect).
    pub fn from_url(url: impl AsRef<str>) -> Result<Self> {
        let mut builder = ConfigBuilder::default();
        builder.set(Key::Store, url.as_ref())?;
        builder.build(Origin::default())
    }

    /// For the fuzzer: the store's feature, and the URL as that store gets it. It is no public API.
    #[cfg(feature = "fuzzing")]
    #[doc(hidden)]
    pub fn store_and_url(&self) -> (&str, StoreUrl) {
        (
            crate::schemes::family(self.scheme()),
            self.store.url.clone(),
        )
    }

    /// Reads a TOML file of at most 1 MiB, in UTF-8 or UTF-16. A relative `password_file` is
    /// relative to the file's folder.
    ///
    /// `app.toml#lock` reads the table `lock` of an application's own file, and `app.toml#tool.lock`
    /// a nested one.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`] with the file, the line and the cause.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        file::load(path.as_ref())
    }

    /// The URL in `FENCELOCK_STORE`, or else the file that `FENCELOCK_CONFIG` names. `None` if
    /// both are unset or empty: there is no default store, because a lock that is silently local
    /// protects nothing.
    ///
    /// # Errors
    /// As for [`from_url`](Self::from_url) and [`from_file`](Self::from_file).
    pub fn from_env() -> Result<Option<Self>> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if let Some(url) = variable("FENCELOCK_STORE") {
            let url = url.to_str().ok_or_else(|| invalid("it is not UTF-8"));
            let named = |error: Error| invalid(format!("FENCELOCK_STORE: {}", error.cause()));
            return url.and_then(Self::from_url).map(Some).map_err(named);
        }
        variable("FENCELOCK_CONFIG")
            .map(Self::from_file)
            .transpose()
    }

    /// The embedded store in this user's own folder, which is the same from cron as from a shell.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`] if the user has no home folder, and [`ErrorKind::Denied`] if
    /// the folder cannot be made private.
    #[cfg(feature = "file")]
    pub fn local() -> Result<Self> {
        let folder = fencelock_file::local_folder()?.into_os_string();
        let mut config = Self::from_url("file:///")?;
        config.store.url.path = folder
            .into_string()
            .map_err(|_| invalid("the home folder's path is not UTF-8"))?;
        Ok(config)
    }

    /// The scheme of the store's URL, in lower case.
    pub fn scheme(&self) -> &str {
        &self.store.url.scheme
    }

    /// The namespace, the `ttl` and the other settings.
    pub fn settings(&self) -> &Settings {
        &self.store.settings
    }

    /// Changes settings, for the mirror too, over whatever a file or a URL said.
    #[must_use]
    pub fn with_settings(mut self, change: impl Fn(&mut Settings)) -> Self {
        change(&mut self.store.settings);
        if let Some(mirror) = &mut self.mirror {
            change(&mut mirror.settings);
        }
        self
    }

    /// Sets the namespace to exactly this text. Text from a flag or an environment variable is
    /// better parsed as a [`Namespace`] first, which refuses a stray comment or quotes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidConfig`] if it is no valid [`Namespace`].
    pub fn with_namespace(self, namespace: &str) -> Result<Self> {
        let namespace = Namespace::new(namespace)?;
        Ok(self.with_settings(|settings| settings.namespace = namespace.clone()))
    }

    /// Sets how long a lock outlives its holder's last renewal.
    #[must_use]
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.origin.forget(Key::Ttl);
        self.with_settings(|settings| settings.ttl = ttl)
    }

    /// Sets the label that `status` shows.
    #[must_use]
    pub fn with_label(mut self, label: &str) -> Self {
        self.origin.forget(Key::Label);
        self.with_settings(|settings| settings.label = Some(label.to_owned()))
    }

    /// Has the store ask this function at each new login, for a password that expires, such as a
    /// token of RDS IAM or ElastiCache. It replaces the URL's password and `password_file`.
    ///
    /// The function gives a password, or a pair of a user and a password. Its time counts towards
    /// `request_timeout`. Its error is shown, so it must hold no secret, and is
    /// [`ErrorKind::Unavailable`] unless it is an [`Error`] of another kind.
    ///
    /// ```
    /// # async fn new_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let config = fencelock::Config::from_url("rediss://app@cache.example")?
    ///     .with_credentials(|| async { Ok(new_token().await?) });
    /// # Ok::<(), fencelock::Error>(())
    /// ```
    #[must_use]
    pub fn with_credentials<F, C>(mut self, ask: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<C, BoxError>> + Send + 'static,
        C: Into<Credentials>,
    {
        self.store.set_credentials(credentials::from_function(ask));
        self
    }

    /// As [`with_credentials`](Self::with_credentials), for the mirror if there is one.
    #[must_use]
    pub fn with_mirror_credentials<F, C>(
        mut self,
        ask: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<C, BoxError>> + Send + 'static,
        C: Into<Credentials>,
    {
        if let Some(mirror) = &mut self.mirror {
            mirror.set_credentials(credentials::from_function(ask));
        }
        self
    }

    /// Makes a client that only looks, by `status` and `list`. It writes nothing to the store, and
    /// needs only the right to read.
    #[must_use]
    pub fn read_only(self) -> Self {
        self.with_settings(|settings| settings.read_only = true)
    }

    /// Keeps the client from asking the server for risky settings, and from logging them.
    #[must_use]
    pub fn without_risk_warnings(mut self) -> Self {
        self.logs_risks = false;
        self
    }

    /// Keeps the client's connections and renewals on a thread of their own, so that a long
    /// computation or a blocked runtime does not cost the lock. All such clients share that thread.
    ///
    /// The price is two wake-ups across threads for each call, and that a process which hangs keeps
    /// its locks: bound the job with [`lease`](crate::Lock::lease). The thread does not follow
    /// tokio's paused clock.
    #[must_use]
    pub fn with_watchdog_thread(mut self) -> Self {
        self.watchdog_thread = true;
        self
    }

    /// Adds a URL scheme for a store of the application's own, to this configuration alone. It
    /// takes precedence over a built-in scheme.
    ///
    /// `connect` takes its own parameters from the URL, and calls [`StoreUrl::finish`].
    #[must_use]
    pub fn register<S, F>(
        mut self,
        scheme: &str,
        connect: impl Fn(StoreUrl, Settings) -> F + Send + Sync + 'static,
    ) -> Self
    where
        S: Store,
        F: Future<Output = Result<S>> + Send + 'static,
    {
        self.schemes.register(scheme, connect);
        self
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("store", &self.store)
            .field("mirror", &self.mirror)
            .finish_non_exhaustive()
    }
}
