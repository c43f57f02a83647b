//! A watch that retries for ever. kube's own has no timeout for a list, and starts its back-off
//! again before each one.

use std::{fmt::Debug, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Config, DefaultBackoff, Event},
};
use serde::de::DeserializeOwned;
use tokio::time;

use super::refusal;

/// For one page of a list. A watch that fails does so sooner than this too.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Update<K> {
    Event(Event<K>),
    Failed(Failure),
    /// The watch has stood for a while since its last failure, with nothing to show.
    Recovered,
}

#[derive(Clone, Debug)]
pub struct Failure {
    /// The API server answered, and does not let us.
    pub is_refusal: bool,
    pub message: String,
}

/// The objects with one value of a field.
pub fn only(field: &str, value: &str) -> Config {
    from_cache().fields(&format!("{field}={value}"))
}

/// The objects that have a label, whatever its value.
pub fn labelled(key: &str) -> Config {
    from_cache().labels(key)
}

/// Every node lists at once after an outage, so the API server's cache must do, and kube asks for
/// that only if the list is not paged.
fn from_cache() -> Config {
    Config { page_size: None, ..Config::default().any_semantic() }
}

pub fn updates<K>(api: Api<K>, config: Config) -> impl Stream<Item = Update<K>> + Unpin
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    retrying(move || watcher::watcher(api.clone(), config.clone()).boxed()).boxed()
}

/// As [`updates`], for a caller that only logs failures.
pub fn events<K>(
    api: Api<K>,
    config: Config,
    failed: impl Fn(String),
) -> impl Stream<Item = Event<K>> + Unpin
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    updates(api, config).filter_map(move |update| {
        std::future::ready(match update {
            Update::Event(event) => Some(event),
            Update::Failed(failure) => {
                failed(failure.message);
                None
            }
            Update::Recovered => None,
        })
    })
}

struct Retrying<F, S> {
    start: F,
    watch: S,
    /// It starts again by itself, after two minutes with no failure.
    backoff: DefaultBackoff,
    pause: Option<Duration>,
    is_listing: bool,
    has_failed: bool,
}

fn retrying<K, S>(start: impl Fn() -> S) -> impl Stream<Item = Update<K>>
where
    S: Stream<Item = watcher::Result<Event<K>>> + Unpin,
{
    let (watch, backoff) = (start(), DefaultBackoff::default());
    let state =
        Retrying { start, watch, backoff, pause: None, is_listing: true, has_failed: false };
    stream::unfold(state, |mut state| async { Some((state.next().await, state)) })
}

impl<K, F, S> Retrying<F, S>
where
    F: Fn() -> S,
    S: Stream<Item = watcher::Result<Event<K>>> + Unpin,
{
    async fn next(&mut self) -> Update<K> {
        if let Some(pause) = self.pause.take() {
            time::sleep(pause).await;
        }
        let failure = loop {
            match time::timeout(PATIENCE, self.watch.next()).await {
                Ok(Some(Ok(event))) => {
                    self.is_listing = matches!(event, Event::Init | Event::InitApply(_));
                    return Update::Event(event);
                }
                Ok(Some(Err(error))) => break describe(&error),
                Err(_) if !self.is_listing && std::mem::take(&mut self.has_failed) => {
                    return Update::Recovered;
                }
                Err(_) if !self.is_listing => {}
                Ok(None) | Err(_) => {
                    (self.watch, self.is_listing) = ((self.start)(), true);
                    let message = format!("a list got no answer in {PATIENCE:?}");
                    break Failure { is_refusal: false, message };
                }
            }
        };
        (self.pause, self.has_failed) = (self.backoff.next(), true);
        Update::Failed(failure)
    }
}

fn describe(error: &watcher::Error) -> Failure {
    let status = match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => refusal(error),
        watcher::Error::WatchError(status) => Some(status.code),
        watcher::Error::NoResourceVersion => None,
    };
    Failure { is_refusal: matches!(status, Some(401 | 403)), message: error.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each of the first failures comes, in seconds.
    async fn failures<S>(start: impl Fn() -> S, count: usize) -> Vec<u64>
    where
        S: Stream<Item = watcher::Result<Event<()>>> + Unpin,
    {
        let began = time::Instant::now();
        let failed = |update| {
            std::future::ready(
                matches!(update, Update::Failed(_)).then(|| began.elapsed().as_secs()),
            )
        };
        retrying(start).filter_map(failed).take(count).collect().await
    }

    #[tokio::test(start_paused = true)]
    async fn failed_lists_back_off_though_each_begins_with_an_event() {
        let attempt = || stream::iter([Ok(Event::Init), Err(watcher::Error::NoResourceVersion)]);
        let times = failures(|| stream::repeat_with(attempt).flatten(), 10).await;
        assert!(times[6] > 25 && times[9] - times[8] >= 30, "{times:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_that_gets_no_answer_is_tried_again_and_a_quiet_watch_is_not() {
        let then_silence = |event| stream::iter([Ok(event)]).chain(stream::pending());
        let times = failures(|| then_silence(Event::Init), 2).await;
        assert!(times[0] == 30 && (60..63).contains(&times[1]), "{times:?}");
        let quiet = failures(|| then_silence(Event::InitDone), 1);
        assert!(time::timeout(Duration::from_secs(3600), quiet).await.is_err());
    }
}
