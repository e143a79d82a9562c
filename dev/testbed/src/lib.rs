//! Starts real servers for fencelock's tests.
//!
//! `cargo xtask test` installs the programs and names their folder in the environment. Without
//! it nothing is started, and tests that need a server show as ignored.

mod certificates;
mod checks;
mod curl;
mod etcd;
mod folder;
mod kind;
mod kubernetes;
mod launchers;
mod mysql;
mod node;
mod object;
mod on_exit;
mod peer_network;
mod port;
mod postgres;
mod process;
mod redis;
mod server;
mod small_disk;
mod topology;
mod waiting;
mod zookeeper;

pub use self::certificates::{Authority, Issued, Recipe};
pub use self::checks::{exclude_each_other, expect_busy, refusal};
pub use self::curl::curl;
pub use self::etcd::{EtcdCluster, EtcdOverTls};
pub use self::kind::Kind;
pub use self::kubernetes::as_cluster_admin;
pub use self::mysql::MySqlTls;
pub use self::postgres::{PgBouncer, PostgresPair, give_to_the_server, psql};
pub use self::redis::{RedisCluster, RedisSentinel, RedisTls, ask_redis};
pub use self::server::{Server, launcher, source};
pub use self::small_disk::SmallDisk;
pub use self::topology::{Cut, Replicated, Shape, Topology, Trait};
pub use self::zookeeper::{ZooKeeperEnsemble, ZooKeeperTls};
