//! Runs the server and devices through a seed's steps, then stops the faults and lets them converge.

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;
use sync_core::store::Store;
use sync_core::{Sequence, SpaceId, Timestamp};
use tempfile::TempDir;

use super::app::{SPACES, VIEWS};
use super::device::{Memory, SimulatedDevice, Token, is_live};
use super::events::{RequestFault, SystemFault, UserAction};
use super::model::Model;
use super::network::Message;
use super::server::Server;
use super::user::Fresh;
use super::{Result, Run};

/// The maximum number of request rounds for convergence after the faults stop.
const ROUNDS: usize = 500;
/// The maximum number of distinct increments that a counter can encode.
const INCREMENTS: u32 = 30;

/// Combinations that random selection would rarely produce. One seed in 16 uses each of them exclusively.
const THEMES: [(&[UserAction], &[SystemFault]); 6] = [
    (&[UserAction::Upsert, UserAction::Upsert, UserAction::Delete], &[SystemFault::ViewChanged]),
    (
        &[UserAction::Upsert, UserAction::Update],
        &[SystemFault::Pruned, SystemFault::ServerRestored],
    ),
    (
        &[
            UserAction::Upsert,
            UserAction::SetAndIncrement,
            UserAction::Resolve,
            UserAction::ResolveToAValue,
        ],
        &[],
    ),
    (
        &[UserAction::Upsert, UserAction::Form, UserAction::AskToMerge],
        &[SystemFault::DeviceCloned, SystemFault::Pruned],
    ),
    (&[UserAction::Upsert, UserAction::Update], &[SystemFault::TokenChanged]),
    (
        &[UserAction::Upsert, UserAction::SetAndIncrement, UserAction::MoveToAProject],
        &[SystemFault::MembershipChanged, SystemFault::RulesChanged],
    ),
];

pub struct Simulation<'r, S> {
    seed: u64,
    pub run: &'r mut Run,
    pub model: Model,
    pub server: Server<S>,
    pub simulated_devices: Vec<SimulatedDevice>,
    pub messages: Vec<Message>,
    pub has_slow_views: bool,
    pub spaces: Vec<SpaceId>,
    /// A seed enables only a subset of the actions and faults, to explore their interactions in depth.
    user_actions: Vec<UserAction>,
    request_faults: Vec<RequestFault>,
    system_faults: Vec<SystemFault>,
    /// The extra weight of request faults and system faults, above their base rates.
    unrest: u8,
    increments: u32,
    /// The index of the backed-up device, the bytes of its file, and its user's knowledge at that time.
    file_backup: Option<(usize, Vec<u8>, Memory)>,
    directory: TempDir,
}

fn some<T: Copy>(all: &[T], share: f64, random: &mut Rng) -> Vec<T> {
    all.iter().copied().filter(|_| random.f64() < share).collect()
}

impl<'r, S: Store> Simulation<'r, S> {
    pub fn new(seed: u64, run: &'r mut Run, store: S) -> Result<Self> {
        let (random, directory) = (&mut Rng::with_seed(!seed), tempfile::tempdir()?);
        let spaces = Vec::from_iter(SPACES[..random.usize(1..=2)].iter().flat_map(SpaceId::new));
        let mut simulated_devices = Vec::new();
        for (name, user) in
            &[("ana", "ana"), ("ben", "ben"), ("tablet", "ana")][..random.usize(2..=3)]
        {
            let mut simulated_device = SimulatedDevice::open(
                directory.path().join(name),
                user,
                Memory::default(),
                random.u64(..),
            )?;
            for (space, name) in
                spaces.iter().flat_map(|space| (0..3).map(move |name| (space, name)))
            {
                let view = if name == 0 { random.usize(..3) } else { random.usize(..2 * VIEWS) };
                if view < VIEWS {
                    run.tell(format_args!(
                        "{} follows view {view} of {space} as {name}",
                        simulated_device.name
                    ));
                    simulated_device.follow(space, name, Some(view))?;
                }
            }
            simulated_devices.push(simulated_device);
        }
        let mut model = Model::default();
        model.has_rules = random.u8(..3) == 0;
        run.tell(format_args!("rules: {}", model.has_rules));
        let theme = THEMES.get(seed as usize % 16);
        Ok(Self {
            seed,
            run,
            server: Server::start(store.into(), model.has_rules, random)?,
            model,
            simulated_devices,
            messages: Vec::new(),
            has_slow_views: random.u8(..4) == 0 || seed.is_multiple_of(16),
            spaces,
            user_actions: theme.map_or_else(
                || [some(UserAction::VARIANTS, 0.4, random), vec![UserAction::Upsert]].concat(),
                |it| it.0.into(),
            ),
            request_faults: some(RequestFault::VARIANTS, 0.6, random),
            system_faults: theme
                .map_or_else(|| some(SystemFault::VARIANTS, 0.25, random), |it| it.1.into()),
            unrest: [0, 10, 30][random.usize(..3)],
            increments: 0,
            file_backup: None,
            directory,
        })
    }

    pub async fn run(mut self, steps: &[u64], empty_store: &impl AsyncFn() -> Result<S>) -> Result {
        for &step in steps {
            // Each step has its own generator, so removing other steps during shrinking has little
            // effect on it.
            let random = &mut Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ (step << 32));
            if let Err(error) = self.step(step, random, empty_store).await {
                let killed = |it: &SimulatedDevice| error.to_string().contains(&it.death());
                let who = self.simulated_devices.iter().position(killed).ok_or(error)?;
                self.run
                    .note("fault: killed_within_a_transaction", &self.simulated_devices[who].name);
                self.reopen(who, random, |_, _| Ok(()))?;
            }
        }
        self.settle(&mut Rng::with_seed(self.seed)).await?;
        for space in &self.spaces {
            self.simulated_devices.iter().try_for_each(|simulated_device| {
                simulated_device.check_replica(space, &self.model)
            })?;
            let faults = self.server.engine.verify(space).await?;
            ensure!(faults.is_empty(), "the server is damaged: {faults:?}");
        }
        for simulated_device in &self.simulated_devices {
            simulated_device.check_writes(&self.model)?;
            simulated_device.check_accounts(&self.model)?;
        }
        if self.model.has_no_copies() {
            self.model.accounts.check_no_duplicates(&self.model.list_final_states())?;
        }
        Ok(())
    }

    async fn step(
        &mut self,
        step: u64,
        random: &mut Rng,
        empty_store: &impl AsyncFn() -> Result<S>,
    ) -> Result {
        let who = random.usize(..12) % self.simulated_devices.len();
        let space = self.spaces[random.usize(..4) / 3 % self.spaces.len()].clone();
        let simulated_device = &mut self.simulated_devices[who];
        simulated_device.away = simulated_device.away.saturating_sub(1);
        match random.u8(..100 + self.unrest) {
            0..26 if self.increments < INCREMENTS => {
                let action = self.user_actions[random.usize(..self.user_actions.len())];
                let fresh = Fresh { value: step, increment: 1 << (2 * self.increments) };
                self.increments += u32::from(matches!(
                    action,
                    UserAction::Increment | UserAction::SetAndIncrement | UserAction::Group
                ));
                simulated_device.write(
                    (&space, action),
                    &fresh,
                    random,
                    (&mut self.model, self.run),
                )
            }
            0..30 => {
                simulated_device.attend(random.u8(..3) > 0, &mut self.model, self.run).map(drop)
            }
            30..40 | 100.. => match random.choice(&self.system_faults) {
                Some(&system_fault) => {
                    self.system_fault(system_fault, (who, &space), step, random, empty_store).await
                }
                None => Ok(()),
            },
            40..50 => self.ask(who, random),
            50..75 => match random.choice(0..self.messages.len()) {
                Some(index) => self.transmit_with_fault(index, random).await,
                None => Ok(()),
            },
            _ => {
                for _ in 0..random.u8(1..4) {
                    self.ask(who, random)?;
                    for index in (0..self.messages.len()).rev().flat_map(|index| [index; 2]) {
                        if self
                            .messages
                            .get(index)
                            .is_some_and(|it| it.life == self.simulated_devices[who].life)
                        {
                            self.transmit_with_fault(index, random).await?;
                        }
                    }
                }
                Ok(())
            }
        }
    }

    fn ask(&mut self, who: usize, random: &mut Rng) -> Result {
        // A sync that does not long-poll pulls only once, so it must be restarted.
        let simulated_device = &mut self.simulated_devices[who];
        if simulated_device.away > 0 {
            return Ok(());
        } else if simulated_device.syncer.is_settled() && !is_live(simulated_device.life) {
            simulated_device.restart_sync(random.u64(..));
        }
        self.send(who, Duration::from_millis(random.u64(..3000))).map(drop)
    }

    async fn transmit_with_fault(&mut self, index: usize, random: &mut Rng) -> Result {
        let request_fault = random
            .choice(&self.request_faults)
            .copied()
            .filter(|_| random.u8(..100) < 15 + self.unrest);
        // A request fault often also takes the device offline for several turns.
        let life = self.messages[index].life;
        if let Some(simulated_device) =
            self.simulated_devices.iter_mut().find(|it| it.life == life && request_fault.is_some())
        {
            simulated_device.away = random.u8(..12).saturating_sub(4);
        }
        self.messages[index].is_due = random.u8(..20) == 0;
        self.carry(index, request_fault, random).await.map(drop)
    }

    /// Closes a device's file, calls `change` on it, and reopens it.
    fn reopen(
        &mut self,
        who: usize,
        random: &mut Rng,
        change: impl FnOnce(&Path, &mut Memory) -> Result,
    ) -> Result {
        let simulated_device = self.simulated_devices.remove(who);
        simulated_device.spare()?;
        let (path, user, mut memory) =
            (simulated_device.path.clone(), simulated_device.user, simulated_device.memory.clone());
        drop(simulated_device);
        change(&path, &mut memory)?;
        self.simulated_devices
            .insert(who, SimulatedDevice::open(path, user, memory, random.u64(..))?);
        Ok(())
    }

    async fn system_fault(
        &mut self,
        system_fault: SystemFault,
        (who, space): (usize, &SpaceId),
        step: u64,
        random: &mut Rng,
        empty_store: &impl AsyncFn() -> Result<S>,
    ) -> Result {
        let (simulated_device, engine) = (&mut self.simulated_devices[who], &self.server.engine);
        let mut detail = simulated_device.name.clone();
        match system_fault {
            SystemFault::ClockJumpAndSleep => {
                simulated_device.clock.set_wall(Timestamp(random.u64(..4_000_000_000_000)));
                simulated_device.clock.sleep(Duration::from_secs(random.u64(..1_000_000)));
            }
            SystemFault::LongDelay => _ = self.send(who, Duration::from_secs(600))?,
            SystemFault::ViewChanged => {
                let (name, view) =
                    (random.usize(..3), Some(random.usize(..=VIEWS)).filter(|it| *it < VIEWS));
                simulated_device.follow(space, name, view)?;
                detail += &format!(" follows view {view:?} of {space} as {name}");
            }
            SystemFault::TokenChanged => {
                simulated_device.token =
                    [Token::Good, Token::Good, Token::Expired, Token::ReadOnly][random.usize(..4)];
                detail += &format!(" {:?}", simulated_device.token);
            }
            SystemFault::DeviceRestarted => self.reopen(who, random, |_, _| Ok(()))?,
            SystemFault::DeviceDoomed => simulated_device.schedule_crash(random)?,
            SystemFault::DeviceRestored | SystemFault::DeviceCloned => {
                return self.copy_a_file(system_fault, who, random);
            }
            SystemFault::Pruned => {
                let from = Sequence(random.u64(..=2 * self.model.end(space).0));
                // A prune that fails partway leaves its earlier steps committed.
                self.server.injector.set(Some(random.i64(0..40)));
                _ = engine.prune(space, from).await;
                self.server.injector.set(None);
                self.model.has_doubts = true;
                detail = format!("{space} through #{}", engine.head(space).await?.horizon.sequence);
            }
            SystemFault::EpochRotated => {
                detail = format!("{space} to {}", engine.rotate_epoch(space).await?)
            }
            SystemFault::RulesChanged => {
                self.model.has_rules = !self.model.has_rules;
                self.server.restart(self.model.has_rules, random)?;
                detail = self.model.has_rules.to_string();
            }
            SystemFault::MembershipChanged | SystemFault::HostWrites => {
                self.server
                    .write(space, system_fault == SystemFault::MembershipChanged, step, random)
                    .await?;
                self.server.read_log(space, &[], &mut self.model, self.run).await?;
                detail = space.to_string();
            }
            SystemFault::ServerRestored => {
                if !self.server.back_up_or_restore(empty_store, random, &mut self.model).await? {
                    self.run.tell("the server is backed up");
                    return Ok(());
                }
                self.model.has_stale_pushes |= self.messages.iter().any(Message::is_repeated_push);
                detail.clear();
            }
        }
        self.run.note(system_fault, detail);
        Ok(())
    }

    /// Restores or clones a device from the file backup, or creates the backup if there is none.
    fn copy_a_file(&mut self, system_fault: SystemFault, who: usize, random: &mut Rng) -> Result {
        let Some((of, bytes, kept)) = self.file_backup.take() else {
            let mut backup = None;
            self.reopen(who, random, |path, memory| {
                backup = Some((who, std::fs::read(path)?, memory.clone()));
                Ok(())
            })?;
            self.run.tell(format_args!("{} is backed up", self.simulated_devices[who].name));
            self.file_backup = backup;
            return Ok(());
        };
        self.model.has_twins = true;
        let (clone, name) =
            (self.directory.path().join("clone"), self.simulated_devices[of].name.clone());
        if system_fault == SystemFault::DeviceCloned && !clone.exists() {
            self.run.note(system_fault, name);
            std::fs::write(&clone, bytes)?;
            self.simulated_devices.push(SimulatedDevice::open(
                clone,
                self.simulated_devices[of].user,
                kept,
                random.u64(..),
            )?);
            return Ok(());
        }
        self.run.note(SystemFault::DeviceRestored, name);
        self.reopen(of, random, |path, memory| {
            *memory = kept;
            Ok(std::fs::write(path, bytes)?)
        })
    }

    /// Runs to convergence with no new writes or faults. Users requeue a few undelivered writes and
    /// dismiss the rest.
    async fn settle(&mut self, random: &mut Rng) -> Result {
        self.run.tell("the faults stop");
        self.has_slow_views = false;
        for simulated_device in &mut self.simulated_devices {
            simulated_device.spare()?;
            simulated_device.token = Token::Good;
            if !is_live(simulated_device.life) {
                simulated_device.restart_sync(random.u64(..) & !1);
            }
        }
        let mut remaining_requeues = random.u8(..16).saturating_sub(4);
        for _ in 0..ROUNDS {
            let (mut moved, mut stored) = (false, false);
            for who in 0..self.simulated_devices.len() {
                while self.simulated_devices[who].attend(
                    remaining_requeues > 0,
                    &mut self.model,
                    self.run,
                )? {
                    remaining_requeues = remaining_requeues.saturating_sub(1);
                }
                self.simulated_devices[who].syncer.retry_now();
                stored |= self.send(who, Duration::ZERO)?;
            }
            for index in (0..self.messages.len()).rev() {
                moved |= self.carry(index, None, random).await?;
            }
            if !moved
                && !stored
                && self
                    .simulated_devices
                    .iter()
                    .all(|simulated_device| simulated_device.syncer.is_settled())
            {
                return Ok(());
            }
            self.messages.iter_mut().for_each(|message| message.is_due = !moved);
        }
        Err("the devices do not settle".into())
    }
}
