//! Finding a server that grants or resumes a session.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use fencelock_core::store::{Host, Moment};
use fencelock_core::{Error, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use zookeeper_client as zk;

use crate::config::{Config, DEFAULT_PORT};
use crate::connection::Connection;
use crate::error::translate;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What to ask a server for.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) ttl: Duration,
    /// How long the connection may be silent. The client pings within three eighths of this.
    pub(crate) patience: Duration,
    pub(crate) resumed: Option<&'a zk::SessionInfo>,
}

impl Terms<'_> {
    /// For a new session. A lock has 0.45 `ttl` left just before a renewal, so the client's default
    /// patience of 0.4 `ttl` would leave no time to reconnect.
    pub(crate) fn new(ttl: Duration) -> Self {
        Self {
            ttl,
            patience: ttl / 4,
            resumed: None,
        }
    }
}

/// Why one server gave no connection.
enum Failure {
    Silent,
    Refused(Error),
    /// The session to resume has ended.
    Final(Error),
}

/// Connects, and tells when the successful attempt began.
///
/// For a new session this fails once every server has refused. Otherwise it goes on, so the caller
/// sets the time limit.
pub(crate) async fn dial(config: &Config, terms: Terms<'_>) -> Result<(Connection, Moment)> {
    let Terms {
        ttl,
        patience,
        resumed,
    } = terms;
    let head_start = patience.min(config.request_timeout / 4);
    let count = config.servers.len();
    let first = RandomState::new().hash_one(()) as usize % count;
    let mut idle: VecDeque<_> = (0..count)
        .map(|i| ((first + i) % count, Duration::ZERO))
        .collect();
    let mut failures: Vec<Option<Failure>> = (0..count).map(|_| None).collect();
    let mut attempts = FuturesUnordered::new();
    loop {
        attempts.extend(idle.pop_front().map(|(index, pause)| async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let dialled = Moment::now();
            let outcome = attempt(config, &config.servers[index], terms).await;
            (index, outcome.map(|connection| (connection, dialled)))
        }));
        // A silent server holds up the others only so long. They do not all start at once, because
        // a second handshake would take the session from the first.
        let next = tokio::time::timeout(head_start, attempts.next()).await;
        let Ok(Some((index, outcome))) = next else {
            continue;
        };
        match outcome {
            Ok(connected) => return Ok(connected),
            Err(Failure::Final(error)) => return Err(error),
            Err(failure) => failures[index] = Some(failure),
        }
        if resumed.is_none()
            && let Some(error) = verdict(&failures)
        {
            return Err(error);
        }
        idle.push_back((index, (ttl / 40).min(LONGEST_PAUSE) / count as u32));
    }
}

/// Once every server has been tried: a refusal that will not pass, or else any if none was silent.
fn verdict(failures: &[Option<Failure>]) -> Option<Error> {
    let mut refusals = Vec::new();
    for failure in failures {
        if let Failure::Refused(error) = failure.as_ref()? {
            refusals.push(error);
        }
    }
    let lasting = refusals.iter().find(|e| e.kind() != ErrorKind::Unavailable);
    let any = refusals
        .first()
        .filter(|_| refusals.len() == failures.len());
    lasting.or(any).map(|&error| error.clone())
}

async fn attempt(config: &Config, server: &Host, terms: Terms<'_>) -> Result<Connection, Failure> {
    let Terms {
        ttl,
        patience,
        resumed,
    } = terms;
    let mut address = server.address(DEFAULT_PORT);
    let mut connector = zk::Client::connector()
        .with_session_timeout(ttl)
        .with_connection_timeout(patience)
        .with_fail_eagerly();
    if let Some(session) = resumed {
        connector = connector.with_session(session.clone());
    }
    if let Some(security) = &config.security {
        connector = connector.with_tls(security.options());
        address.insert_str(0, "tcp+tls://");
    }
    let dialled = Moment::now();
    let open = |connector| Connection::open(connector, &address, config.answer_limit());
    let opened = match &config.login {
        None => open(connector).await,
        // A server that enforces authentication wants the password right behind the handshake. But
        // one on Netty can answer those two in the wrong order, which the client cannot read.
        Some(login) => match open(login.present(connector.clone())).await {
            Err(zk::Error::NoHosts) if resumed.is_none() && dialled.elapsed() < patience => {
                async { login.present_late(open(connector).await?).await }.await
            }
            opened => opened,
        },
    };
    let error = match opened {
        Ok(connection) => return Ok(connection),
        Err(error) => error,
    };
    Err(match (error, &config.security) {
        (zk::Error::NoHosts | zk::Error::Timeout, _) if dialled.elapsed() >= patience => {
            Failure::Silent
        }
        (error @ zk::Error::SessionExpired, _) if resumed.is_some() => {
            Failure::Final(translate(error))
        }
        (error @ zk::Error::NoHosts, Some(security)) if resumed.is_none() => {
            match tokio::time::timeout(patience, security.diagnose(server)).await {
                Ok(fault) => Failure::Refused(fault.unwrap_or_else(|| translate(error))),
                Err(_) => Failure::Silent,
            }
        }
        (error, _) => Failure::Refused(translate(error)),
    })
}
