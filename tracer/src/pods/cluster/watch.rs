//! Keeps the view in step with the API server. It only ever lists and watches.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Config, Resource};
use tokio::time::sleep;

use super::View;
use super::health::{Health, News, Watch};
use super::objects::Kept;
use super::slim::Slim;
use super::table::Table;
use crate::text::counted;

/// How long the server is asked to keep each watch open.
pub const WATCH_LENGTH: Duration = Duration::from_secs(60);
/// A page is held whole while it is parsed, and a pod is some 10 kB of JSON.
const PAGE_SIZE: u32 = 250;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Runs for as long as the process does.
pub async fn all(config: Config, view: Arc<RwLock<View>>) {
    let url = config.cluster_url.to_string();
    let url = url.trim_end_matches('/');
    let client = log_in(url, &config).await;
    let watchers = Watchers {
        client,
        view: &view,
        health: RefCell::default(),
        start: Instant::now(),
    };
    tokio::join!(
        watchers.follow(|view| &mut view.services),
        watchers.follow(|view| &mut view.slices),
        watchers.follow(|view| &mut view.pods),
        watchers.follow(|view| &mut view.nodes),
        watchers.follow(|view| &mut view.namespaces),
        watchers.follow(|view| &mut view.policies),
        watchers.tell(url),
    );
}

/// A credential plug-in may need the very network that is broken, so this too is tried again.
async fn log_in(url: &str, config: &Config) -> Client {
    let mut said = false;
    loop {
        match Client::try_from(config.clone()) {
            Ok(client) => return client,
            Err(error) if !said => warn(url, &format!("cannot be used ({})", root_cause(&error))),
            Err(_) => {}
        }
        said = true;
        sleep(LONGEST_PAUSE).await;
    }
}

fn warn(url: &str, trouble: &str) {
    log::warn!(
        "the API server at {url} {trouble}; going on with what this node knows, and retrying"
    );
}

struct Watchers<'a> {
    client: Client,
    view: &'a RwLock<View>,
    health: RefCell<Health>,
    start: Instant,
}

type TableOf<T> = fn(&mut View) -> &mut Table<T>;

impl Watchers<'_> {
    /// After any error it lists afresh: a resumed watch gives no sign that it has caught up.
    async fn follow<T: Kept>(&self, table: TableOf<T>) {
        self.report::<T>(Watch::Listing);
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let error = self.follow_until_error(table).await;
            self.change(table, Table::lose_watch);
            log::debug!("watching {}: {error}", T::Api::plural(&()));
            if let Some(trouble) = trouble(&error) {
                self.report::<T>(Watch::Failed(trouble));
            }
            if began.elapsed() > 2 * WATCH_LENGTH {
                pause = FIRST_PAUSE;
            }
            // Every node loses the server at once; they must not all come back at once.
            let chance = (RandomState::new().hash_one(()) % 1000) as f64 / 1000.0;
            sleep(pause.mul_f64(0.5 + chance)).await;
            pause = LONGEST_PAUSE.min(pause.mul_f64(1.5));
        }
    }

    async fn follow_until_error<T: Kept>(&self, table: TableOf<T>) -> watcher::Error {
        let config = watcher::Config::default()
            .page_size(PAGE_SIZE)
            .timeout(WATCH_LENGTH.as_secs() as u32);
        let mut events = pin!(watcher(Api::<Slim<T>>::all(self.client.clone()), config));
        loop {
            match events.next().await.expect("a watcher never ends") {
                Ok(Event::Init) => self.change(table, Table::start_listing),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    self.change(table, |table| table.insert(object.key, object.kept));
                }
                Ok(Event::Delete(object)) => self.change(table, |table| table.remove(&object.key)),
                Ok(Event::InitDone) => {
                    self.change(table, Table::finish_listing);
                    self.report::<T>(Watch::Current);
                }
                Err(error) => return error,
            }
        }
    }

    fn change<T>(&self, table: TableOf<T>, change: impl FnOnce(&mut Table<T>)) {
        let mut view = self.view.write().unwrap_or_else(PoisonError::into_inner);
        change(table(&mut view));
    }

    fn report<T: Kept>(&self, watch: Watch) {
        let mut health = self.health.borrow_mut();
        health.set(&T::Api::plural(&()), watch, self.start.elapsed());
    }

    async fn tell(&self, url: &str) {
        loop {
            sleep(Duration::from_millis(250)).await;
            let news = self.health.borrow_mut().news(self.start.elapsed());
            match news {
                Some(News::Trouble(trouble)) => warn(url, &trouble),
                Some(News::Working) => {
                    let view = self.view.read().unwrap_or_else(PoisonError::into_inner);
                    let pods = counted(view.pods.len() as u64, "pod");
                    let services = counted(view.services.len() as u64, "Service");
                    drop(view);
                    log::info!("in step with the API server at {url} ({pods}, {services})");
                }
                None => {}
            }
        }
    }
}

/// Completes "the API server ...". A watch that has merely expired is no trouble.
fn trouble(error: &watcher::Error) -> Option<String> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let (WatchError(status)
    | InitialListFailed(kube::Error::Api(status))
    | WatchStartFailed(kube::Error::Api(status))
    | WatchFailed(kube::Error::Api(status))) = error
    else {
        return Some(format!("cannot be reached ({})", root_cause(error)));
    };
    match status.code {
        410 => None,
        401 => Some("refuses our credentials".to_owned()),
        403 => Some("forbids list and watch".to_owned()),
        code => Some(format!("answers {code} {}", status.reason)),
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}
