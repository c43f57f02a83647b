//! Generates HTTP/1.1 exchanges that are as awkward as the protocol allows.

use std::ops::Range;

use fastrand::Rng;

const DATE: &str = "Date: Fri, 25 Dec 2026 09:00:00 GMT";

/// In a body, this must never be taken for a head.
pub const DECOY: &str = "HTTP/1.1 200 OK\r\nDate: Fri, 25 Dec 2026 09:00:00 GMT\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n";

pub struct Exchange {
    pub request: Vec<u8>,
    /// How much of the request the server reads before it sends a 1xx, and how long that is.
    pub interim: (usize, usize),
    /// With any 1xx.
    pub response: Vec<u8>,
    /// The one line that may come to say `close`.
    pub line: Option<Range<usize>>,
    /// Where in the response the server begins another write.
    pub cuts: Vec<usize>,
    /// The client sends the next request before it reads this response.
    pub is_pipelined: bool,
}

impl Exchange {
    pub fn generate(rng: &mut Rng) -> Self {
        let method = ["GET", "HEAD", "POST", "PUT"][rng.usize(..4)];
        let expects = method == "PUT";
        let (mut headers, body) =
            if method.starts_with('P') { framed_body(rng) } else { Default::default() };
        headers.extend(expects.then(|| "Expect: 100-continue".to_owned()));
        let path = "p".repeat(rng.usize(..100));
        let mut request = head(rng, &format!("{method} /{path} HTTP/1.1"), headers).into_bytes();
        let mut response = String::new();
        if expects {
            response = format!("HTTP/1.1 100 Continue\r\n{DATE}\r\n\r\n");
        }
        let interim = (request.len(), response.len());
        request.extend(body);

        let status = [200, 200, 200, 204, 304, 404][rng.usize(..6)];
        let (mut headers, body) = framed_body(rng);
        let connection =
            [None, None, Some("Connection: keep-alive"), Some("Connection: keep-alive, TE")]
                [rng.usize(..4)];
        let date = (rng.u8(..8) > 0).then_some(DATE);
        headers.extend(connection.into_iter().chain(date).map(str::to_owned));
        let head = head(rng, &format!("HTTP/1.1 {status} Reason"), headers);
        let line = connection.or(date).filter(|line| !line.contains("TE")).map(|line| {
            let start = interim.1 + head.to_lowercase().find(&line.to_lowercase()).unwrap();
            start..start + line.len()
        });
        let mut response = (response + &head).into_bytes();
        let head_end = response.len();
        if method != "HEAD" && matches!(status, 200 | 404) {
            response.extend(body);
        }
        let mut cuts = vec![
            interim.1,
            head_end,
            rng.usize(interim.1..head_end),
            rng.usize(head_end..=response.len()),
        ];
        cuts.retain(|&cut| cut == interim.1 || rng.u8(..3) == 0);
        cuts.push(response.len());
        cuts.sort();
        Self { request, interim, response, line, cuts, is_pipelined: !expects && rng.u8(..5) == 0 }
    }

    /// Whether `received` is the response with its line changed. It must be that, or the response.
    #[track_caller]
    pub fn was_rewritten(&self, received: &[u8]) -> bool {
        if received == self.response {
            return false;
        }
        let mut changed = self.response.clone();
        if let Some(line) = self.line.clone() {
            let width = line.len() - "Connection:".len();
            changed[line].copy_from_slice(format!("Connection:{:>width$}", "close").as_bytes());
        }
        assert!(
            received == changed,
            "sent {}\ngot {}",
            self.response.escape_ascii(),
            received.escape_ascii()
        );
        true
    }
}

fn head(rng: &mut Rng, first_line: &str, mut headers: Vec<String>) -> String {
    headers.extend((0..rng.u8(..4)).map(|_| format!("X-Filler: {}", "x".repeat(rng.usize(..300)))));
    rng.shuffle(&mut headers);
    let recased = headers.iter().map(|header| match rng.u8(..3) {
        0 => header.to_lowercase(),
        1 => header.to_uppercase(),
        _ => header.clone(),
    });
    format!("{first_line}\r\n{}\r\n", String::from_iter(recased.map(|header| header + "\r\n")))
}

/// A body as it goes on the wire, and the header that says where it ends.
fn framed_body(rng: &mut Rng) -> (Vec<String>, Vec<u8>) {
    let parts = Vec::from_iter((0..rng.u8(..4)).map(|_| match rng.u8(..4) {
        0 => Vec::from_iter((0..rng.usize(1..3000)).map(|_| rng.u8(..))),
        1 => b"0\r\n\r\nGET / HTTP/1.1\r\n\r\n".to_vec(),
        _ => DECOY.into(),
    }));
    if rng.bool() {
        let body = parts.concat();
        return (vec![format!("Content-Length: {}", body.len())], body);
    }
    let chunks = parts
        .iter()
        .flat_map(|part| [format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat());
    let end = if rng.bool() { "0\r\n\r\n".to_owned() } else { format!("0\r\n{DATE}\r\n\r\n") };
    (vec!["Transfer-Encoding: chunked".to_owned()], chunks.chain(end.into_bytes()).collect())
}
