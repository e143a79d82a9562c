//! The conformance suite on a real Redis, and the cases that only Redis needs.

mod foreign;
mod format;
mod queue;
mod server;
mod support;

use std::process::ExitCode;

use fencelock_conformance::Target;
use fencelock_redis::RedisStore;
use fencelock_testbed::Kind;

/// Adds cases, each under the name of its function.
macro_rules! with_cases {
    ($target:expr, $($module:ident::$case:ident),* $(,)?) => {
        $target$(.case(stringify!($case), $module::$case))*
    };
}

fn main() -> ExitCode {
    let source = fencelock_testbed::source(Kind::Redis);
    let target = Target::new("redis", source, RedisStore::connect).litter(support::litter);
    fencelock_conformance::run([with_cases!(
        target,
        format::writes_the_stored_format,
        format::number_is_the_servers_clock_to_the_microsecond,
        format::numbers_rise_after_the_clock_steps_back,
        format::key_with_other_data_fails_only_its_own_entry,
        format::force_and_list_leave_other_data_alone,
        queue::request_delivered_twice_makes_one_claim,
        queue::grant_keeps_the_waiters_expiry,
        queue::waiter_outlasts_dead_waiters_by_its_own_timer,
        queue::waiter_notices_an_expiry_after_the_one_ahead_left,
        queue::expired_waiter_never_comes_back,
        queue::abandoned_claims_leave_no_key,
        queue::one_wait_outlives_a_reset_of_its_connection,
        queue::stalled_moves_calls_and_waiters_to_a_new_connection,
        queue::long_batch_keeps_each_result_with_its_entry,
        server::flushed_script_is_loaded_again,
        server::restart_without_data_is_reported_and_numbers_rise,
        server::wrong_credentials_are_denied_and_not_shown,
        server::missing_privilege_is_denied_and_redissons_channel_optional,
        server::databases_are_apart_and_a_missing_one_is_refused,
        server::demoted_primary_is_left_and_a_replica_refused,
        server::full_server_refuses_new_claims_and_keeps_old_ones,
        server::eviction_is_warned_of_and_ends_the_claim,
        foreign::foreign_holders_are_busy_shown_and_never_released,
        foreign::only_the_first_waiter_polls_a_silent_holder,
        foreign::redissons_announcement_wakes_our_waiter,
        foreign::our_waiter_leads_redissons_fair_queue_and_leaves_it,
        foreign::cancelled_waits_leave_no_subscription_or_seat,
        foreign::redissons_waiter_is_woken_and_gets_a_turn,
        foreign::redissons_fair_waiter_is_woken_and_gets_a_turn,
        foreign::turn_is_left_for_redisson_alone_and_ends_unused,
    )])
}
