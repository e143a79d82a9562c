//! The shop's data: a list of orders in a file, with no protection of its own.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) const STOCK: usize = 50;

pub(crate) struct Shop {
    folder: PathBuf,
}

impl Shop {
    pub(crate) fn create(folder: &Path) -> io::Result<Self> {
        fs::write(folder.join("orders"), "")?;
        Ok(Self::open(folder))
    }

    pub(crate) fn open(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self { folder }
    }

    /// The buyer of each order.
    pub(crate) fn orders(&self) -> io::Result<Vec<String>> {
        let orders = fs::read_to_string(self.folder.join("orders"))?;
        Ok(orders.lines().map(str::to_owned).collect())
    }

    /// Sells one item, unless they are gone or this buyer has one. It checks, takes the payment,
    /// and only then writes, so two sales at once can both pass the check.
    pub(crate) async fn sell(&self, buyer: &str) -> io::Result<()> {
        let orders = self.orders()?;
        if orders.len() >= STOCK || orders.iter().any(|earlier| earlier == buyer) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
        let mut file = fs::File::options()
            .append(true)
            .open(self.folder.join("orders"))?;
        io::Write::write_all(&mut file, format!("{buyer}\n").as_bytes())
    }
}
