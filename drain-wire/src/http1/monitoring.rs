//! Knows a scrape or a health check by its own bytes. Only a GET can be one.

use zerocopy::{FromBytes, IntoBytes};

use super::line::{Line, WINDOW};

const METHOD: &[u8] = b"GET ";

/// The path at which a pod says that it is scraped.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
pub struct ScrapePath {
    /// The start of a request line, and which of its bits are meant.
    words: [u64; WINDOW as usize / 8],
    masks: [u64; WINDOW as usize / 8],
    length: u64,
}

impl ScrapePath {
    /// `None` for one that is too long to be compared, and for the root, which clients ask for too.
    pub fn new(text: &str) -> Option<Self> {
        let path = text.split('?').next()?.trim().trim_start_matches('/');
        let (mut bytes, mut masks) = ([0; WINDOW as usize], [0; WINDOW as usize]);
        let length = METHOD.len() + 1 + path.len();
        let line = METHOD.iter().chain(b"/").chain(path.as_bytes());
        bytes.iter_mut().zip(line).for_each(|(place, byte)| *place = *byte);
        masks.get_mut(..length)?.fill(u8::MAX);
        let words = |bytes: [u8; WINDOW as usize]| {
            core::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
        };
        (!path.is_empty()).then(|| Self {
            words: words(bytes),
            masks: words(masks),
            length: length as u64,
        })
    }

    #[inline(always)]
    fn begins(&self, line: &Line) -> bool {
        let mut difference = 0;
        for (index, (word, mask)) in (0..).zip(self.words.iter().zip(&self.masks)) {
            difference |= (line.word(index) ^ word) & mask;
        }
        difference == 0
    }
}

/// For the first line of a GET.
#[inline(always)]
pub fn is_scrape<'a>(line: &Line, own_path: impl FnOnce() -> Option<&'a ScrapePath>) -> bool {
    let Some(end) = line.end_of_path() else { return false };
    line.has_before(end, b"/metrics")
        || (line.has_before(end, b"ometheus") && line.has_before(end - 3, b"/prometh"))
        || own_path().is_some_and(|path| path.length == u64::from(end) && path.begins(line))
}

/// For one of its headers.
#[inline(always)]
pub fn names_a_monitor(line: &Line) -> bool {
    macro_rules! any_of {
        ($($text:literal),* $(,)?) => { false $(|| line.starts_like($text))* };
    }
    line.starts_like(b"user-agent: ")
        && any_of![
            b"user-agent: prometheus/",
            b"user-agent: vm_promscrape",
            b"user-agent: vmagent",
            b"user-agent: alloy/",
            b"user-agent: grafanaagent/",
            b"user-agent: datadog agent/",
            b"user-agent: blackbox exporter/",
            b"user-agent: blackbox-exporter/",
            b"user-agent: kube-probe/",
            b"user-agent: elb-healthchecker/",
            b"user-agent: amazon-route53-heal",
            b"user-agent: googlehc/",
            b"user-agent: load balancer agent",
            b"user-agent: edge health probe",
            b"user-agent: envoy/hc",
            b"user-agent: consul health check",
        ]
}
