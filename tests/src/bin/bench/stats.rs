//! Medians, spreads, targets and limits.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        let at = self.0.partition_point(|&other| other < value);
        self.0.insert(at, value);
    }

    pub fn time_ms(&mut self, work: impl FnOnce()) {
        self.push(seconds(work) * 1000.0);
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

/// For a target that is also the limit. After a miss the benchmark goes on to its other figures, and then fails.
pub fn target(what: impl fmt::Display, is_met: bool) {
    println!("{}: {what}, which is the limit too", verdict(is_met));
    HAS_FAILED.fetch_or(!is_met, Ordering::Relaxed);
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

pub fn has_failed() -> bool {
    HAS_FAILED.load(Ordering::Relaxed)
}

pub fn ratio_at_most(what: &str, ours: &Samples, theirs: &Samples, limit: f64) {
    let ratio = ours.median() / theirs.median();
    target(format_args!("{what}: {ratio:.3}, at most {limit:.3}"), ratio <= limit);
}

/// What each side took in each round. Sides are compared round by round, because the machine's speed drifts.
pub struct Rounds<const SIDES: usize>([Vec<f64>; SIDES]);

impl<const SIDES: usize> Rounds<SIDES> {
    pub fn take(rounds: usize, mut cost: impl FnMut(usize) -> f64) -> Self {
        let (mut costs, mut random) =
            ([(); SIDES].map(|()| Vec::new()), fastrand::Rng::with_seed(0));
        for _ in 0..rounds {
            // A side that always came after the same one would inherit the same caches.
            let mut order: [usize; SIDES] = std::array::from_fn(|side| side);
            random.shuffle(&mut order);
            order.into_iter().for_each(|side| costs[side].push(cost(side)));
        }
        Self(costs)
    }

    pub fn of(&self, side: usize, figure: impl Fn(f64) -> f64) -> Samples {
        let mut samples = Samples::default();
        self.0[side].iter().for_each(|&cost| samples.push(figure(cost)));
        samples
    }

    /// One side's cost over another's, and the run's noise: three standard errors of that median.
    pub fn ratio(&self, side: usize, other: usize) -> (f64, f64) {
        let mut ratios = Samples::default();
        self.0[side].iter().zip(&self.0[other]).for_each(|(one, other)| ratios.push(one / other));
        let standard_error =
            0.93 * (ratios.percentile(75) - ratios.percentile(25)) / (ratios.0.len() as f64).sqrt();
        (ratios.median(), 3.0 * standard_error)
    }

    /// For a target that may be missed. The limit is that we are no slower than the last release.
    pub fn judge(&self, what: impl fmt::Display, is_met: bool, [ours, released]: [usize; 2]) {
        let (ratio, noise) = self.ratio(ours, released);
        let (verdict, has_failed) = (verdict(is_met), ratio > 1.0 + noise);
        let slower = if has_failed { "SLOWER: " } else { "" };
        println!(
            "{verdict}: {what}; {slower}{ratio:.3} of the last release's time, and the limit is {:.3}",
            1.0 + noise
        );
        HAS_FAILED.fetch_or(has_failed, Ordering::Relaxed);
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// Compares rates. Side 0 is ours, 1 has nothing of ours, 2 is the last release, and 3 a floor, if there is one.
#[derive(Clone, Copy)]
pub struct Comparison {
    /// Whether the last release does its work on this kernel. If not, it is no limit.
    pub has_release: bool,
}

impl Comparison {
    /// `least` is the target for the share of its rate that our side keeps.
    pub fn run<const SIDES: usize>(
        self,
        unit: &str,
        rounds: usize,
        amount: usize,
        least: f64,
        load: impl Fn(usize),
    ) {
        let rounds = Rounds::<SIDES>::take(rounds, |side| seconds(|| load(side)));
        self.judge(unit, &rounds, amount, least);
    }

    /// For rounds that were timed in seconds.
    pub fn judge<const SIDES: usize>(
        self,
        unit: &str,
        rounds: &Rounds<SIDES>,
        amount: usize,
        least: f64,
    ) {
        let rate = |side| rounds.of(side, |seconds| amount as f64 / seconds);
        let share = |side| rounds.ratio(1, side).0;
        println!("{unit} a second: with {:.0}, without {:.0}", rate(0), rate(1));
        (3..SIDES).for_each(|floor| println!("the floor keeps {:.3}", share(floor)));
        let (what, is_met) =
            (format!("{unit}: a ratio of {:.3}, at least {least}", share(0)), share(0) >= least);
        if self.has_release {
            println!("the last release keeps {:.3}", share(2));
            rounds.judge(what, is_met, [0, 2]);
        } else {
            println!("{}: {what}; NO LIMIT, as the last release does not load", verdict(is_met));
        }
    }
}
