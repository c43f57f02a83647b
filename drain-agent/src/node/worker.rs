//! A thread that owns one thing, and runs jobs on it in the order in which they come.

use std::{io, sync::mpsc, thread};

type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

pub struct Worker<T>(mpsc::Sender<Job<T>>);

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(name: &str, mut owned: T) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job<T>>();
        let work = move || queue.into_iter().for_each(|job| job(&mut owned));
        thread::Builder::new().name(name.to_owned()).spawn(work)?;
        Ok(Self(jobs))
    }

    pub fn run(&self, job: impl FnOnce(&mut T) + Send + 'static) {
        // The thread ends only by a panic, and that ends the process.
        let _ = self.0.send(Box::new(job));
    }
}
