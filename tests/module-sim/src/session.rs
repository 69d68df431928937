//! What the module knows of this process: the GPUs that it has attached, and the objects that it
//! has allocated.
//!
//! Nothing waits while it holds the lock, so a GPU that hangs keeps no other thread from another
//! GPU.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sim_state::Gpu;

use crate::status::Status;

/// Handles that the module picks start here, away from those that NVML picks.
const FIRST_HANDLE: u32 = 0xc1d0_0001;

/// A GPU as the module names it.
#[derive(Clone)]
pub struct Card {
    pub id: u32,
    /// Its place among all the node's GPUs.
    pub instance: u32,
    pub gpu: Gpu,
}

struct Session {
    started: bool,
    cards: Vec<Card>,
    attached: Vec<Card>,
    /// The GPU behind each handle that has one.
    objects: BTreeMap<u32, Card>,
    clients: Vec<u32>,
    handles_picked: u32,
}

static OPENED: AtomicBool = AtomicBool::new(false);
static SESSION: Mutex<Session> = Mutex::new(Session::EMPTY);

impl Session {
    const EMPTY: Session = Session {
        started: false,
        cards: Vec::new(),
        attached: Vec::new(),
        objects: BTreeMap::new(),
        clients: Vec::new(),
        handles_picked: 0,
    };
}

fn session() -> MutexGuard<'static, Session> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn note_open() {
    OPENED.store(true, Relaxed);
}

/// Whether this process has ever opened the control file.
pub fn was_opened() -> bool {
    OPENED.load(Relaxed)
}

/// The error is the code that NVML is to return.
pub fn start() -> Result<(), u32> {
    sim_state::start_session()?;
    let card = |(instance, gpu): (u32, Gpu)| Card {
        id: u32::from(gpu.bus()) << 8,
        instance,
        gpu,
    };
    let cards = (0..).zip(Gpu::all()).map(card).collect();
    *session() = Session {
        started: true,
        cards,
        ..Session::EMPTY
    };
    Ok(())
}

pub fn has_started() -> bool {
    session().started
}

pub fn cards() -> Vec<Card> {
    session().cards.clone()
}

pub fn card(id: u32) -> Result<Card, Status> {
    session()
        .cards
        .iter()
        .find(|card| card.id == id)
        .cloned()
        .ok_or(Status::InvalidArgument)
}

pub fn attached_cards() -> Vec<Card> {
    session().attached.clone()
}

pub fn attached_card(id: u32) -> Result<Card, Status> {
    session()
        .attached
        .iter()
        .find(|card| card.id == id)
        .cloned()
        .ok_or(Status::InvalidArgument)
}

/// Opening a GPU's device file is what attaches it. That is counted only while NVML is running.
pub fn attach(minor: u32) {
    let mut session = session();
    let is_it = |card: &&Card| card.gpu.minor == minor;
    let Some(card) = session.cards.iter().find(is_it).cloned() else {
        return;
    };
    if session
        .attached
        .iter()
        .any(|attached| attached.id == card.id)
    {
        return;
    }
    session.attached.push(card.clone());
    drop(session);
    card.gpu.attach();
}

pub fn pick_handle() -> u32 {
    let mut session = session();
    session.handles_picked += 1;
    FIRST_HANDLE + session.handles_picked
}

pub fn add_client(handle: u32) {
    session().clients.push(handle);
}

pub fn add_object(handle: u32, card: Card) {
    session().objects.insert(handle, card);
}

pub fn card_behind(handle: u32) -> Option<Card> {
    session().objects.get(&handle).cloned()
}

/// NVML has shut down when its last client is freed.
pub fn free(handle: u32) {
    let mut session = session();
    let was_last_client = session.clients == [handle];
    session.objects.remove(&handle);
    session.clients.retain(|client| *client != handle);
    if was_last_client {
        let attached: Vec<Gpu> = session.attached.drain(..).map(|card| card.gpu).collect();
        *session = Session::EMPTY;
        drop(session);
        sim_state::end_session(&attached);
    }
}
