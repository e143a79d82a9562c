//! A wall clock for this process alone, which the runner can make wrong.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};

static ERROR_SECONDS: AtomicI64 = AtomicI64::new(0);

pub(super) fn set_error(seconds: i64) -> Result<()> {
    ERROR_SECONDS.store(seconds, Relaxed);
    let shown = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let real = rustix::time::clock_gettime(rustix::time::ClockId::Realtime).tv_sec;
    // The runner may freeze this process between the two readings.
    ensure!(
        shown.abs_diff((real + seconds).unsigned_abs()) < 60,
        "the wall clock did not move"
    );
    Ok(())
}

/// Takes the place of the C library's function, which the standard library calls.
///
/// # Safety
/// `time` must be valid for writes, as for that function.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: i32, time: *mut nix::libc::timespec) -> i32 {
    use nix::libc::{CLOCK_REALTIME, SYS_clock_gettime, syscall};
    // SAFETY: the caller vouches for the pointer, and the kernel has filled it if the call succeeded.
    unsafe {
        let status = syscall(SYS_clock_gettime, clock, time) as i32;
        if status == 0 && clock == CLOCK_REALTIME {
            (*time).tv_sec += ERROR_SECONDS.load(Relaxed);
        }
        status
    }
}
