//! A token bucket.

use std::time::Duration;

use tokio::time::Instant;

pub struct Rate {
    interval: Duration,
    burst: u32,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl Rate {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: Instant::now() }
    }

    pub fn take(&mut self) -> bool {
        let now = Instant::now();
        let full_at = self.full_at.max(now) + self.interval;
        let has_token = full_at <= now + self.interval * self.burst;
        if has_token {
            self.full_at = full_at;
        }
        has_token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn gives_a_burst_and_then_one_an_interval() {
        let mut rate = Rate::new(Duration::from_secs(2), 3);
        let mut available = || std::iter::from_fn(|| rate.take().then_some(())).count();
        assert_eq!(available(), 3);
        tokio::time::advance(Duration::from_secs(5)).await;
        assert_eq!(available(), 2);
        tokio::time::advance(Duration::from_secs(500)).await;
        assert_eq!(available(), 3);
    }
}
