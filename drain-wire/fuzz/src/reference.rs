//! Where the messages of a stream begin and end, by `httparse` and RFC 9112.

use httparse::{EMPTY_HEADER, Header, Request, Response, Status};

/// Offsets in the stream.
#[derive(Debug)]
pub struct Message {
    pub first_line_end: usize,
    pub head_end: usize,
    /// It may lie past the stream's end.
    pub end: usize,
    pub is_head: bool,
    pub is_interim: bool,
}

/// The messages before the first that is unfinished or invalid, or whose length is in doubt.
pub fn requests(stream: &[u8]) -> Vec<Message> {
    let mut messages = Vec::new();
    while let Some(message) = request(stream, end_of(&messages)) {
        messages.push(message);
    }
    messages
}

pub fn responses(stream: &[u8], requests: &[Message]) -> Vec<Message> {
    let (mut messages, mut answered) = (Vec::new(), 0);
    while let Some(message) =
        requests.get(answered).and_then(|asked| response(stream, end_of(&messages), asked.is_head))
    {
        answered += usize::from(!message.is_interim);
        messages.push(message);
    }
    messages
}

pub fn end_of(messages: &[Message]) -> usize {
    messages.last().map_or(0, |last| last.end)
}

fn request(stream: &[u8], start: usize) -> Option<Message> {
    let mut headers = [EMPTY_HEADER; 32];
    let mut head = Request::new(&mut headers);
    let head_end = start + complete(head.parse(stream.get(start..)?))?;
    Some(Message {
        first_line_end: first_line_end(stream, start)?,
        head_end,
        end: body_end(stream, head_end, head.headers, head_end)?,
        is_head: head.method == Some("HEAD"),
        is_interim: false,
    })
}

fn response(stream: &[u8], start: usize, is_to_head: bool) -> Option<Message> {
    let mut headers = [EMPTY_HEADER; 32];
    let mut head = Response::new(&mut headers);
    let head_end = start + complete(head.parse(stream.get(start..)?))?;
    let status = head.code?;
    let is_bare = is_to_head || matches!(status, ..200 | 204 | 304);
    Some(Message {
        first_line_end: first_line_end(stream, start)?,
        head_end,
        end: if is_bare { head_end } else { body_end(stream, head_end, head.headers, usize::MAX)? },
        is_head: false,
        is_interim: status < 200,
    })
}

fn body_end(stream: &[u8], start: usize, headers: &[Header<'_>], unstated: usize) -> Option<usize> {
    let values = |name: &str| {
        let named = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        Vec::from_iter(named.map(|header| header.value.trim_ascii().to_ascii_lowercase()))
    };
    match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => Some(unstated),
        ([length], []) => start.checked_add(str::from_utf8(length).ok()?.parse().ok()?),
        ([], [coding]) if coding == b"chunked" => chunks_end(stream, start),
        _ => None,
    }
}

fn chunks_end(stream: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let (line, size) = complete(httparse::parse_chunk_size(&stream[at..]))?;
        at += line;
        if size == 0 {
            return Some(
                at + complete(httparse::parse_headers(&stream[at..], &mut [EMPTY_HEADER; 32]))?.0,
            );
        }
        at = at.checked_add(size.try_into().ok()?)?;
        stream.get(at..)?.strip_prefix(b"\r\n")?;
        at += 2;
    }
}

fn first_line_end(stream: &[u8], start: usize) -> Option<usize> {
    let first = start + stream[start..].iter().position(|byte| !b"\r\n".contains(byte))?;
    Some(first + stream[first..].iter().position(|&byte| byte == b'\n')? + 1)
}

fn complete<T, E>(result: Result<Status<T>, E>) -> Option<T> {
    if let Ok(Status::Complete(value)) = result { Some(value) } else { None }
}
