//! The MySQL and MariaDB store for fencelock.
