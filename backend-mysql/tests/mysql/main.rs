//! The conformance suite on MariaDB and on MySQL, and a case for each of their traps.

mod claims;
mod connections;
mod crowds;
mod hosted;
mod kinds;
mod names;
mod relay;
mod renewals;
mod replicas;
mod security;
mod servers;
mod support;
mod tokens;
mod waiting;

use std::process::ExitCode;
use std::sync::Arc;

use fencelock_conformance::{Source, Target};
use fencelock_core::store::StoreUrl;
use fencelock_mysql::MySqlStore;
use fencelock_testbed::{Kind, MySqlTls, Server};

/// Adds cases under the names of their functions. With a `Kind`, they start servers of their own.
macro_rules! cases {
    ($target:ident, $module:ident: $($case:ident),+ $(,)?) => {
        $($target = $target.case(stringify!($case), $module::$case);)+
    };
    ($target:ident, $module:ident($kind:ident): $($case:ident),+ $(,)?) => {
        $($target = $target.case(stringify!($case), move |context| $module::$case(context, $kind));)+
    };
}

fn main() -> ExitCode {
    let skips = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mysql/skips.txt");
    fencelock_conformance::run_pinned(
        skips,
        [
            target("mariadb", Kind::MariaDb),
            target("mysql", Kind::MySql),
            secured_target(),
        ],
    )
}

/// MySQL over TLS, as a user with a client certificate and the least privileges.
fn secured_target() -> Target {
    let source = Source::Start(Arc::new(|| {
        Ok(Box::new(MySqlTls::start_with(Kind::MySql, SHOW_LOCKS)?))
    }));
    Target::new("mysql_tls", source, MySqlStore::connect).litter(|mut url: StoreUrl, namespace| {
        url.user = Some("root".to_owned());
        url.password = None;
        support::litter(url, namespace)
    })
}

fn target(name: &'static str, kind: Kind) -> Target {
    let mut target = Target::new(name, source(kind), MySqlStore::connect).litter(support::litter);
    cases!(target, names:
        plain_get_lock_and_ours_exclude_each_other,
        names_that_the_server_would_confuse_stay_distinct,
        hashed_name_is_the_documented_expression,
        litter_check_sees_a_held_lock,
    );
    cases!(target, waiting:
        two_claims_of_one_client_never_share_a_lock,
        back_to_back_claims_are_granted_in_call_order,
        renewed_waiter_keeps_its_place_through_dropped_waits,
        withdrawal_that_races_with_the_grant_frees_the_lock,
        cancelled_waits_take_no_lock_and_leave_no_connection,
        waiters_past_the_bound_keep_their_order_and_pass_nobody,
        waiter_polls_while_every_connection_holds_a_lock,
        crosswise_tries_are_busy_and_keep_their_own,
        try_that_would_close_a_deadlock_is_busy,
        grant_on_a_silent_connection_is_not_renewed,
        withdrawal_frees_a_grant_whose_reply_never_comes,
        calls_behind_a_query_share_the_next,
        claim_that_skips_the_try_is_granted_or_queued,
    );
    cases!(target, connections:
        batch_is_one_round_trip_and_rolls_back_only_what_was_busy,
        dropped_acquire_is_withdrawn_and_spares_other_locks,
        killed_connection_disturbs_and_its_claims_are_gone,
        killed_waiter_is_gone_and_spares_other_locks,
        new_locks_pass_a_silent_connection,
        silent_holder_lasts_the_ttl_that_is_reported,
        ten_thousand_locks_share_one_connection,
        only_mariadb_gets_more_connections_for_more_locks,
    );
    cases!(target, kinds:
        slots_match_the_stored_format,
        tries_that_meet_at_the_gate_win_while_they_fit,
        readers_without_a_connection_come_in_up_to_the_cap,
        slot_that_a_stranger_holds_blocks,
    );
    cases!(target, kinds(kind): tables_may_be_missing_denied_or_stale);
    cases!(target, tokens: release_succeeds_although_preparing_then_breaks_the_connection);
    cases!(target, tokens(kind):
        tokens_rise_across_kills_whatever_the_server_defaults,
        tokens_rise_past_the_ceiling_and_a_dropped_table,
        tokens_rise_whether_or_not_their_read_can_be_prepared,
    );
    cases!(target, renewals:
        renewal_passes_a_backlog_of_other_calls,
        polls_of_many_waiters_share_their_round_trips,
        silent_waiters_cost_one_ttl_in_all,
        waiters_behind_a_silent_shared_connection_expire_before_their_turn,
        waiters_whose_end_the_server_missed_are_killed,
        claims_on_a_replaced_session_are_gone,
        replaced_session_grants_and_releases_nothing,
        waiters_of_a_dead_client_leave_the_queue,
    );
    cases!(target, crowds:
        crowd_comes_in_with_one_round_trip_and_a_number_each,
        crowd_waits_on_one_connection_and_comes_in_as_it_fits,
        claim_that_leaves_a_waiting_crowd_takes_nothing_with_it,
        holder_in_a_crowd_does_not_renew_a_claim_on_another_connection,
        crowd_is_not_queued_behind_its_own_readers_that_are_leaving,
    );
    cases!(target, replicas(kind):
        replica_is_refused_unless_it_is_declared_the_primary,
        ordinary_user_sees_a_running_replica_and_is_warned_of_others,
        demoted_primary_grants_and_renews_nothing,
        primary_that_becomes_a_writable_replica_stops_granting,
    );
    cases!(target, servers(kind):
        wrong_password_is_denied_and_the_right_one_works,
        missing_privilege_gives_a_statement_that_works,
        waiter_polls_when_the_server_refuses_a_connection,
        full_server_is_unavailable_and_keeps_held_locks,
        release_that_the_server_refuses_still_frees_the_lock,
        withdrawal_after_a_restart_interrupts_no_stranger,
        risky_settings_are_warned_of,
    );
    cases!(target, hosted: preferred_tls_takes_what_the_server_offers);
    cases!(target, hosted(kind):
        new_password_is_used_and_costs_no_open_connection_its_lock,
        user_with_only_select_sees_the_locks,
        socket_reaches_the_same_locks,
        each_ssl_mode_checks_what_it_says,
        replaced_client_certificate_is_shown_at_the_next_login,
    );
    if kind == Kind::MySql {
        cases!(target, hosted: password_is_sent_through_tls_to_a_plugin_that_asks);
    }
    cases!(target, security: tls_never_falls_back_to_plain_text);
    cases!(target, security(kind):
        certificates_and_host_names_are_verified,
        least_privileges_suffice_and_each_is_needed,
        logins_work_while_the_password_cache_is_cold,
    );
    if kind == Kind::MariaDb {
        cases!(target, replicas:
            galera_node_is_refused_with_the_reason,
            version_with_an_unsafe_get_lock_is_refused,
        );
    } else {
        cases!(target, replicas: group_member_is_refused_unless_it_is_the_primary);
    }
    target
}

/// What the litter check needs: MariaDB does not show its locks by default.
const SHOW_LOCKS: &[&str] = &[
    "--performance-schema=ON",
    "--performance-schema-instrument=wait/lock/metadata/sql/mdl=ON",
];

/// The usual source, with [`SHOW_LOCKS`].
fn source(kind: Kind) -> Source {
    match fencelock_testbed::source(kind) {
        Source::Start(_) => Source::Start(Arc::new(move || {
            Ok(Box::new(Server::start_with(kind, SHOW_LOCKS)?))
        })),
        other => other,
    }
}
