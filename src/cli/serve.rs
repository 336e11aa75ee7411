//! `geminga serve`: starts the broker's parts in order, and stops them on a signal.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use super::config::{self, Flags, Settings};
use super::output::{counted, print};
use super::{Failure, block_on, stop_signal};
use crate::catalog::{Catalog, FileStore};
use crate::control;
use crate::model::policy::Policies;
use crate::model::units::{MIB, format_size};
use crate::runtime::host;
use crate::shard::{Config, Protocol, Running, data_dir};

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let cpus = host::allowed_cpus()
        .map_err(|error| Failure::failed(format!("cannot list this process's CPUs: {error}")))?;
    let settings = config::load(flags, &cpus, host::raise_file_limit()).map_err(Failure::usage)?;
    tracing_subscriber::fmt()
        .with_max_level(settings.log_level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    // A core that died alone would leave the others acknowledging beside a hole.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    host::check_io_uring().map_err(Failure::failed)?;
    block_on(serve(settings))
}

async fn serve(mut settings: Settings) -> Result<(), Failure> {
    let stop = stop_signal()?;
    let data_dir = &settings.broker.data_dir;
    let _lock = data_dir::take(data_dir).map_err(Failure::failed)?;
    let (native, native_address) = listen(SocketAddr::new(settings.bind, settings.port), "--port")?;
    let (pulsar, pulsar_address) =
        listen(SocketAddr::new(settings.bind, settings.pulsar_port), "--pulsar-port")?;
    let (http, http_address) =
        listen(SocketAddr::new(settings.bind, settings.http_port), "--http-port")?;
    let http = http
        .set_nonblocking(true)
        .and_then(|()| tokio::net::TcpListener::from_std(http))
        .map_err(Failure::failed)?;
    if !settings.bind.is_loopback() {
        tracing::warn!(
            "there is no authentication: whoever can reach {} can read, write and delete every topic",
            settings.bind
        );
    }
    if host::is_in_memory(data_dir).unwrap_or(false) {
        tracing::warn!("{} is on tmpfs, so nothing in it outlasts a reboot", data_dir.display());
    }

    let catalog = open_catalog(data_dir, settings.policies)?;
    if settings.may_shrink_segments {
        fit_segments(&mut settings.broker, catalog.snapshot().broker.shards);
    }
    let listeners = vec![(Protocol::Native, native), (Protocol::Pulsar, pulsar)];
    let running = Running::start(settings.broker.clone(), catalog.clone(), listeners)
        .map_err(Failure::failed)?;
    print(banner(
        &settings,
        running.shard_count(),
        [native_address, pulsar_address, http_address],
    ))?;
    let site = control::Site {
        config: settings.broker,
        http: http_address,
        pulsar_port: pulsar_address.port(),
        pulsar_advertise: settings.pulsar_advertise,
    };

    tokio::select! {
        never = control::serve(http, catalog, running.cores(), site) => match never {},
        () = stop => {}
    }
    running.stop().map_err(Failure::failed)?;
    tracing::info!("stopped cleanly");
    Ok(())
}

/// A shard needs a few segments beyond its data, so each gets at most a sixteenth of its share of the disk.
fn fit_segments(config: &mut Config, shards: u32) {
    if let Ok(space) = File::open(&config.data_dir).and_then(|directory| host::space_of(&directory))
    {
        let most_bytes = space.total_bytes / 16 / u64::from(shards).max(config.cores.len() as u64);
        config.segment_bytes =
            config.segment_bytes.min((most_bytes / MIB as u64).max(1) * MIB as u64);
    }
}

fn listen(address: SocketAddr, flag: &str) -> Result<(TcpListener, SocketAddr), Failure> {
    let bound = host::listen(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(address, listener)| (listener, address)).map_err(|error| {
        Failure::failed(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "port {} is in use on {}; stop what is using it, or choose another with {flag}",
                    address.port(),
                    address.ip()
                )
            }
            io::ErrorKind::AddrNotAvailable => {
                format!("this machine has no address {}; choose another with --bind", address.ip())
            }
            _ => format!("cannot listen on {address}: {error}; choose another port with {flag}"),
        })
    })
}

fn open_catalog(path: &Path, defaults: Policies) -> Result<Catalog, Failure> {
    data_dir::check_catalog_exists(path).map_err(Failure::failed)?;
    let catalog = FileStore::open(path)
        .and_then(|store| Catalog::open(Box::new(store), defaults))
        .map_err(Failure::failed)?;
    data_dir::mark_format(path).map(|()| catalog).map_err(Failure::failed)
}

fn banner(settings: &Settings, shards: u32, [native, pulsar, http]: [SocketAddr; 3]) -> String {
    let cores = &settings.broker.cores;
    let cpus: Vec<_> = cores.iter().map(|core| core.cpu.to_string()).collect();
    let memory = format_size(
        cores.iter().map(|core| core.memory_bytes as u64).sum::<u64>().next_multiple_of(1 << 10),
    );
    let is_default = native == SocketAddr::from(([127, 0, 0, 1], config::DEFAULT_PORT));
    let url = if is_default { String::new() } else { format!(" --url geminga://{native}") };
    format!(
        "Geminga {} is serving\n  \
           native  geminga://{native}\n  \
           pulsar  pulsar://{pulsar}\n  \
           admin   http://{http}\n  \
           data    {}\n  \
           cores   {} on CPUs {}, within {memory}\n\
         Try: echo hello | geminga produce demo{url} && geminga consume demo --from earliest --count 1{url}",
        env!("CARGO_PKG_VERSION"),
        settings.broker.data_dir.display(),
        counted(shards.into(), "shard"),
        cpus.join(","),
    )
}
