//! The one Lua script: how it is called, and what its results mean.

use std::sync::LazyLock;
use std::time::Duration;

use fencelock_core::store::{Answer, Claim, Inspection, Life, Name, Request, Settings};
use fencelock_core::{Holder, Result};
use redis::{Cmd, FromRedisValue, Value};

use crate::error::unexpected_reply;
use crate::keys::Keys;

const SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/uncontended.lua"),
    "local function load_redisson(digits)\n",
    include_str!("lua/redisson.lua"),
    "end\nlocal function load_queue()\n",
    include_str!("lua/queue.lua"),
    "end\n",
    include_str!("lua/verbs.lua"),
);

static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// Redis serves nobody else while a script runs, so a longer batch is sent as several calls.
/// The last request may take a call to twice this, and Lua can unpack some 8,000 keys.
const MAX_CLAIMS: usize = 1000;

/// What the script is asked to do with each entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Acquire,
    Check,
    Release,
    Renew,
    /// Renews a claim only if it holds the lock, and touches no other key.
    Keep,
    Inspect,
    Force,
}

impl Verb {
    fn as_str(self) -> &'static str {
        match self {
            Self::Acquire => "acquire",
            Self::Check => "check",
            Self::Release => "release",
            Self::Renew => "renew",
            Self::Keep => "keep",
            Self::Inspect => "inspect",
            Self::Force => "force",
        }
    }
}

/// What one result of the script is about.
pub(crate) trait Entry {
    fn add_to(&self, call: &mut Call<'_>);
}

impl Entry for Name {
    fn add_to(&self, call: &mut Call<'_>) {
        call.locks.push(call.caller.keys.lock(self));
        call.fields.push(String::new());
    }
}

impl Entry for Claim {
    fn add_to(&self, call: &mut Call<'_>) {
        call.locks.push(call.caller.keys.lock(&self.name));
        call.fields.push(call.caller.keys.field(self.id));
    }
}

impl Entry for Request {
    fn add_to(&self, call: &mut Call<'_>) {
        let mut letter = match self {
            Self::Try(_) => 't',
            Self::Queue(_) => 'q',
        };
        for claim in self.claims() {
            claim.add_to(call);
            call.plan.push(std::mem::replace(&mut letter, '+'));
        }
    }
}

/// What every call of one client has in common.
pub(crate) struct Caller {
    pub(crate) keys: Keys,
    ttl_millis: String,
    holder: String,
    in_cluster: bool,
}

impl Caller {
    pub(crate) fn new(settings: &Settings, in_cluster: bool) -> Self {
        Self {
            keys: Keys::new(&settings.namespace, uuid::Uuid::new_v4().as_u128()),
            ttl_millis: settings.ttl.as_nanos().div_ceil(1_000_000).to_string(),
            holder: settings.holder().encode(),
            in_cluster,
        }
    }

    /// One call for all of `entries`.
    pub(crate) fn call(&self, verb: Verb, entries: &[impl Entry]) -> Call<'_> {
        let mut call = Call {
            caller: self,
            verb,
            entries: 0,
            locks: Vec::new(),
            fields: Vec::new(),
            plan: String::new(),
        };
        entries.iter().for_each(|entry| call.add(entry));
        call
    }

    /// Calls of a bounded size, which have all of `entries` in order.
    pub(crate) fn calls<E: Entry>(&self, verb: Verb, entries: &[E]) -> Vec<Call<'_>> {
        let mut calls: Vec<Call<'_>> = Vec::new();
        for entry in entries {
            match calls.last_mut() {
                Some(call) if call.locks.len() < MAX_CLAIMS => call.add(entry),
                _ => calls.push(self.call(verb, std::slice::from_ref(entry))),
            }
        }
        calls
    }
}

/// One run of the script. It is safe to repeat.
pub(crate) struct Call<'a> {
    caller: &'a Caller,
    verb: Verb,
    entries: usize,
    locks: Vec<String>,
    fields: Vec<String>,
    plan: String,
}

impl Call<'_> {
    fn add(&mut self, entry: &impl Entry) {
        entry.add_to(self);
        self.entries += 1;
    }

    /// How many results the script returns.
    pub(crate) fn entries(&self) -> usize {
        self.entries
    }

    pub(crate) fn verb(&self) -> Verb {
        self.verb
    }

    pub(crate) fn first_lock(&self) -> &str {
        self.locks.first().map_or("", String::as_str)
    }

    /// A key in the lock's slot that never exists, to be declared on a Cluster.
    ///
    /// While a slot moves, a lock's keys may be on two nodes, and neither could tell who is next.
    /// Both refuse a call with several keys of which one is missing, until the move is done.
    fn fence(&self) -> Option<String> {
        let needed = self.caller.in_cluster && self.verb != Verb::Keep;
        let lock = self.locks.first().filter(|_| needed)?;
        Some(format!("{{{lock}}}:absent"))
    }

    pub(crate) fn by_hash(&self) -> Cmd {
        self.command("EVALSHA", &HASH)
    }

    /// For a server that does not have the script. It keeps it from then on.
    pub(crate) fn with_source(&self) -> Cmd {
        self.command("EVAL", SOURCE)
    }

    fn command(&self, name: &str, script: &str) -> Cmd {
        let claims = self.locks.len();
        let mut command = Cmd::with_capacity(7 + 2 * claims, 256 + 128 * claims);
        let fence = self.fence();
        let keys = claims + usize::from(fence.is_some());
        command.arg(name).arg(script).arg(keys);
        command.arg(&self.locks).arg(fence);
        command.arg(self.verb.as_str()).arg(&self.caller.ttl_millis);
        command.arg(&self.caller.holder).arg(&self.plan);
        command.arg(&self.fields);
        command
    }
}

/// What is at a lock's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occupant {
    None,
    Fencelock,
    Redisson,
    /// A string or a hash with an expiry: the lock of a library that announces no release, as far
    /// as anyone can tell.
    Silent,
    /// Something that is no lock.
    Data,
}

impl Occupant {
    pub(crate) fn read(result: Value) -> Result<Self> {
        Self::named(&parse::<String>(result)?)
    }

    fn named(word: &str) -> Result<Self> {
        match word {
            "none" => Ok(Self::None),
            "fencelock" => Ok(Self::Fencelock),
            "redisson" => Ok(Self::Redisson),
            "silent" => Ok(Self::Silent),
            "data" => Ok(Self::Data),
            _ => Err(unexpected_reply()),
        }
    }

    pub(crate) fn is_surely_a_lock(self) -> bool {
        matches!(self, Self::Fencelock | Self::Redisson)
    }
}

/// Where a waiter stands.
pub(crate) enum Standing {
    Granted(u64),
    Gone,
    /// Whom it is right behind, and how soon a claim on the lock may expire.
    Behind(Occupant, Duration),
}

impl Standing {
    pub(crate) fn read(result: Value) -> Result<Self> {
        let (word, number): (String, u64) = parse(result)?;
        Ok(match word.as_str() {
            "granted" => Self::Granted(number),
            "gone" => Self::Gone,
            ahead => Self::Behind(Occupant::named(ahead)?, Duration::from_millis(number)),
        })
    }
}

pub(crate) fn read_answer(request: &Request, result: Value) -> Result<Answer> {
    match (request, parse::<String>(result)?.as_str()) {
        (Request::Queue(_), "queued") => Ok(Answer::Queued(Life::Fresh)),
        (Request::Try(_), "busy") => Ok(Answer::Busy),
        (_, numbers) => {
            let numbers: Result<Vec<u64>, _> = numbers.split(' ').map(str::parse).collect();
            (numbers.ok())
                .filter(|numbers| numbers.len() == request.claims().len())
                .map(|numbers| Answer::Granted(numbers, Life::Fresh))
                .ok_or_else(unexpected_reply)
        }
    }
}

pub(crate) fn read_inspection(result: Value) -> Result<(Occupant, Inspection)> {
    let (word, waiters, number, holder): (String, usize, u64, Vec<u8>) = parse(result)?;
    let occupant = Occupant::named(&word)?;
    let mut inspection = Inspection::default();
    inspection.held = !matches!(occupant, Occupant::None | Occupant::Data);
    inspection.number = (occupant == Occupant::Fencelock).then_some(number);
    inspection.holder = Holder::decode(&holder);
    inspection.waiters = Some(waiters);
    Ok((occupant, inspection))
}

pub(crate) fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    T::from_redis_value(value).map_err(|_| unexpected_reply())
}
