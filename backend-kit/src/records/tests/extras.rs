//! What a store has beside locking: inspection, force, marks, tickets and the record of a switch.

use fencelock_core::store::{ClaimId, Life, MarkChange, Renewed, Share, async_trait};
use fencelock_core::{ErrorKind, Fault, Kind, Result, Store};
use tokio::time::sleep;

use super::server::{Server, Trouble};
use super::{TTL, claim, kind, ms, name, sharing};
use crate::records::{Key, Profile, Queue, Record, Records, Reply};

#[tokio::test(start_paused = true)]
async fn guarantees_follow_from_the_profile() {
    let mut server = Server::new();
    server.profile.clock_error = ms(1500);
    server.profile.write_interval = ms(300);
    server.profile.loses_writes_under = vec![Fault::ConnectionReset];
    server.settings.ttl = ms(3000);
    let client = server.client().await;
    assert_eq!(client.settings(), &server.settings);
    let guarantees = client.guarantees();
    assert_eq!(
        (guarantees.min_ttl, guarantees.expiry_slack),
        (ms(3000), ms(3500))
    );
    assert_eq!(
        guarantees.token_only_under,
        [Fault::ConnectionReset, Fault::ClockJump]
    );
    assert!(guarantees.waiters_poll && !guarantees.pushes_leader);
    assert_eq!(
        client.max_claims_together(Kind::Semaphore),
        Queue::MAX_CLAIMS
    );
    assert_eq!(
        format!("{:?}", client.store),
        r#"RecordStore("distant://")"#
    );
    assert_eq!(client.warnings().await.unwrap(), ["only for tests"]);
    client.stalled();
    assert_eq!(client.calls(), "stalled");
}

#[tokio::test(start_paused = true)]
async fn inspection_tells_who_holds_and_waits_and_writes_nothing() {
    let server = Server::new();
    let client = server.client().await;
    client.hold(claim("expired")).await;
    sleep(TTL).await;
    let held = client.hold(claim("a")).await;
    client.join(claim("a")).await;
    let listed = client.list().await.unwrap();
    assert!(!client.calls().contains("put"));
    let [(name, found)] = listed.try_into().unwrap();
    assert_eq!(
        (name, found.number),
        (held.name.clone(), Some(server.queue(&held).last))
    );
    assert_eq!((found.waiters, found.load), (Some(1), None));
    assert!(found.held && found.since.is_some() && found.holder.is_some());
}

#[tokio::test(start_paused = true)]
async fn force_removes_the_holders_or_one_grant_and_spares_the_next() {
    let server = Server::new();
    let client = server.client().await;
    let first = client.hold(sharing(Share::READ)).await;
    let number = server.queue(&first).last;
    client.hold(sharing(Share::READ)).await;
    client.hold(sharing(Share::READ)).await;
    let writer = client.join(sharing(Share::WRITE)).await;
    for was_there in [true, false] {
        assert_eq!(
            client.force_grant(&first.name, number).await.unwrap(),
            was_there
        );
        assert_eq!(server.queue(&first).claims.len(), 3);
    }
    assert!(client.force(&first.name).await.unwrap());
    assert_eq!(server.queue(&first).first_holder().unwrap().id, writer.id);
    assert!(!client.force(&name("free")).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn downgrade_grants_the_readers_behind_it() {
    let server = Server::new();
    let client = server.client().await;
    let mut writer = client.hold(sharing(Share::WRITE)).await;
    client.join(sharing(Share::READ)).await;
    writer.share = Share::READ;
    client.downgrade(&writer).await.unwrap();
    assert!(server.queue(&writer).claims[1].number.is_some());
}

#[tokio::test(start_paused = true)]
async fn mark_outlives_its_holder_until_it_is_cleared() {
    let client = Server::new().client().await;
    let held = client.hold(claim("a")).await;
    let change = async |change| client.change_mark(&change).await.unwrap();
    assert!(change(MarkChange::Done(held.clone(), 7)).await);
    client.release_one(&held).await;
    assert!(!change(MarkChange::Done(held, 8)).await);
    assert_eq!(client.mark(&name("a")).await.unwrap(), Some(7));
    assert_eq!(client.marks().await.unwrap(), [(name("a"), 7)]);
    assert!(change(MarkChange::Clear(name("a"))).await);
    assert!(!change(MarkChange::Clear(name("a"))).await);
}

#[tokio::test(start_paused = true)]
async fn ticket_keeps_its_number_for_its_duration_and_is_resumed_once() {
    let server = Server::new();
    let (client, other) = (server.client().await, server.client().await);
    let held = client.hold(claim("a")).await;
    let (number, ticket) = (server.queue(&held).last, ClaimId::random());
    assert!(client.detach(&held, ticket, TTL * 3).await.unwrap());
    assert!(!client.detach(&held, ClaimId::random(), TTL).await.unwrap());
    sleep(TTL * 2).await;
    let [first, second] = ["a", "a"].map(claim);
    assert_eq!(
        other.resume(ticket, &first).await.unwrap(),
        Some((number, Life::Fresh))
    );
    assert_eq!(other.resume(ticket, &second).await.unwrap(), None);
    assert!(matches!(
        other.renew_one(&first).await,
        Ok(Renewed::Alive(_))
    ));
}

#[tokio::test(start_paused = true)]
async fn record_of_a_switch_is_replaced_only_if_it_is_as_expected() {
    let client = Server::new().client().await;
    assert_eq!(client.switch_record().await.unwrap(), None);
    client.meet("put", Trouble::Conflict);
    for (expected, new, is_replaced) in [
        (None, "1", true),
        (None, "2", false),
        (Some("1"), "3", true),
    ] {
        assert_eq!(
            client.replace_switch_record(expected, new).await.unwrap(),
            is_replaced
        );
    }
    assert_eq!(client.switch_record().await.unwrap().as_deref(), Some("3"));
}

#[tokio::test]
async fn server_need_not_watch_warn_or_share_its_locks() {
    struct Minimal;

    #[async_trait]
    impl Records for Minimal {
        type Version = ();

        fn describe(&self) -> String {
            unreachable!()
        }

        fn profile(&self) -> Profile {
            unreachable!()
        }

        async fn get(&self, _: &Key) -> Result<Reply<Option<Record<()>>>> {
            unreachable!()
        }

        async fn put(&self, _: &Key, _: &str, _: Option<&()>) -> Result<Reply<Option<()>>> {
            unreachable!()
        }

        async fn list(&self) -> Result<Vec<String>> {
            unreachable!()
        }
    }

    let key = Key::Queue(name("a"));
    assert_eq!(
        kind(&Minimal.watch(&key).await),
        Some(ErrorKind::Unsupported)
    );
    assert!(Minimal.warnings().is_empty() && !Minimal.is_shared_with_others(&key));
}
