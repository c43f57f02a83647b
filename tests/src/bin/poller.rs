//! The benchmarks' rival: a DEL that asks sock_diag every 100 ms until nothing is queued, for
//! 10 s at most. It shares cni-drain's snapshot code, so that only the method differs.

use std::{io, path::PathBuf, thread::sleep, time::Duration};

use drain_core::{diag::Diag, netns::Netns};

fn main() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let path = PathBuf::from(std::env::var_os("CNI_NETNS").unwrap_or_default());
    let mut diag = Netns::open(&path).map_err(io::Error::other)?.enter(Diag::open)?;
    for _ in 0..100 {
        if !diag.snapshot(&[])?.iter().any(|flow| flow.is_live() && flow.unacknowledged > 0) {
            break;
        }
        sleep(Duration::from_millis(100));
    }
    Ok(())
}
