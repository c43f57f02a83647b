//! Medians, spreads and targets.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

static HAS_MISSED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        let at = self.0.partition_point(|&other| other < value);
        self.0.insert(at, value);
    }

    pub fn time_ms(&mut self, work: impl FnOnce()) {
        let began = Instant::now();
        work();
        self.push(began.elapsed().as_secs_f64() * 1000.0);
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[((self.0.len() - 1) * percent + 50) / 100]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

/// The median, and the 10th to the 90th percentile.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(
            f,
            "{:.digits$} ({:.digits$} to {:.digits$})",
            self.median(),
            self.percentile(10),
            self.percentile(90)
        )
    }
}

/// `0..N`, starting at another place in each round, so that no rival always goes first.
pub fn in_turn<const N: usize>(rounds: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(|round| (0..N).map(move |step| (round + step) % N))
}

/// After a miss the benchmark goes on to its other figures, and then fails.
pub fn target(what: impl fmt::Display, is_met: bool) {
    println!("{}: {what}", if is_met { "met" } else { "MISSED" });
    HAS_MISSED.fetch_or(!is_met, Ordering::Relaxed);
}

pub fn has_missed() -> bool {
    HAS_MISSED.load(Ordering::Relaxed)
}

pub fn ratio_at_most(what: &str, ours: &Samples, theirs: &Samples, limit: f64) {
    let ratio = ours.median() / theirs.median();
    target(format_args!("{what}: {ratio:.3}, at most {limit}"), ratio <= limit);
}

/// `load` runs for our side with 0, for the rival's with 1, and for a floor, if there is one, with 2.
pub fn compare<const SIDES: usize>(
    unit: &str,
    rounds: usize,
    amount: usize,
    least: f64,
    load: impl Fn(usize),
) {
    let mut rates = [(); SIDES].map(|()| Samples::default());
    for side in in_turn::<SIDES>(rounds) {
        let began = Instant::now();
        load(side);
        rates[side].push(amount as f64 / began.elapsed().as_secs_f64());
    }
    let share = |rate: &Samples| rate.median() / rates[1].median();
    println!("{unit} a second: with {:.0}, without {:.0}", rates[0], rates[1]);
    rates.get(2).inspect(|floor| println!("the floor keeps {:.3}", share(floor)));
    let ratio = share(&rates[0]);
    target(format_args!("a ratio of {ratio:.3}, at least {least}"), ratio >= least);
}
