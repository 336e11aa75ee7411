//! A broker process with its own directory and ports, and ways to talk to it.

pub mod kafka;
pub mod preload;
pub mod provider;
pub mod pulsar;
pub mod sasl;
pub mod wire;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use geminga::client::{
    Client, Consumer, ConsumerOptions, Message, Outgoing, Position, Producer, SubscriptionType,
};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;

/// For what should happen at once, on a machine that may be very busy.
pub const DEADLINE: Duration = Duration::from_secs(60);
pub const LITTLE_LOCKED_MEMORY: &str = "ulimit -l 64";
pub const BINARY: &str = env!("CARGO_BIN_EXE_geminga");

/// Makes `async fn name(shards: usize)` a test on one shard and on four.
macro_rules! on_1_and_4_shards {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn on_1_shard() {
                super::$name(1).await;
            }

            #[tokio::test]
            async fn on_4_shards() {
                super::$name(4).await;
            }
        }
    )*};
}

pub fn geminga() -> Command {
    isolated(BINARY)
}

/// The command, with none of the settings of whoever runs the tests.
fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("GEMINGA_"))
    {
        command.env_remove(name);
    }
    command.process_group(0);
    command
}

/// The filter stays with one thread, and passes to the processes that it starts.
pub fn without_io_uring<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    let filter = SeccompFilter::new(
        calls.map(|call| (call, Vec::new())).into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope
            .spawn(|| {
                seccompiler::apply_filter(&program).unwrap();
                work()
            })
            .join()
            .unwrap()
    })
}

/// A value for `--cores` that runs so many, on whatever CPUs there are.
pub fn cores(count: usize) -> String {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = (0..1024).filter(|cpu| allowed.is_set(*cpu)).collect::<Vec<_>>();
    cpus.iter().cycle().take(count).map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, signal).unwrap();
        // Its other threads run on until the one that took the signal has had a turn.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        }
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.0.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Broker {
    process: Option<Process>,
    pub cores: usize,
    pub flags: Vec<String>,
    /// A shell command, such as `ulimit`, to start it after.
    pub setup: Option<String>,
    /// It runs under a seccomp filter like Docker's. `REFUSE_IO_URING=1` sets this for every test.
    pub refuses_io_uring: bool,
    /// An address of its own, so that no other test can take its ports while it restarts.
    pub host: String,
    pub port: u16,
    pub pulsar_port: u16,
    pub kafka_port: u16,
    pub amqp_port: u16,
    pub http_port: u16,
    pub banner: String,
    /// For its commands, calls and raw connections.
    pub token: Option<String>,
    pub scratch: tempfile::TempDir,
}

impl Broker {
    pub fn start(cores: usize) -> Self {
        Self::start_with(cores, &[])
    }

    /// Starts a replicated cluster of one broker.
    pub fn start_replicated(cores: usize) -> Self {
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, "0123456789abcdef0123456789abcdef").unwrap();
        let mut broker = Self::stopped(cores, &["--replicas=1"]);
        let free = std::net::TcpListener::bind((&*broker.host, 0)).unwrap().local_addr().unwrap();
        broker.flags.extend([
            format!("--peers={free}"),
            format!("--peer-port={}", free.port()),
            format!("--peer-secret={}", secret.path().display()),
        ]);
        broker.launch();
        broker
    }

    pub fn start_with(cores: usize, flags: &[&str]) -> Self {
        let mut broker = Self::stopped(cores, flags);
        broker.launch();
        broker
    }

    pub fn stopped(cores: usize, flags: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let [_, _, a, b] = std::process::id().to_be_bytes();
        Self {
            process: None,
            cores,
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            host: format!(
                "127.{}.{b}.{}",
                1 + a % 127,
                1 + COUNT.fetch_add(1, Ordering::Relaxed) % 250
            ),
            setup: None,
            refuses_io_uring: std::env::var_os("REFUSE_IO_URING").is_some(),
            port: 0,
            pulsar_port: 0,
            kafka_port: 0,
            amqp_port: 0,
            http_port: 0,
            banner: String::new(),
            token: None,
            scratch: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.scratch.path().join("data")
    }

    /// Small segments make every test roll, seal and checkpoint.
    pub fn serve_command(&self) -> Command {
        let mut command = match &self.setup {
            None => geminga(),
            Some(setup) => {
                let mut shell = isolated("sh");
                shell.args(["-c", &format!("{setup} && exec \"$@\""), "sh", BINARY]);
                shell
            }
        };
        command.env("GEMINGA_SEGMENT_SIZE", "2M").args([
            "serve",
            "--bind",
            &self.host,
            "--cores",
            &cores(self.cores),
        ]);
        command.args([
            "--port",
            &self.port.to_string(),
            "--pulsar-port",
            &self.pulsar_port.to_string(),
            "--kafka-port",
            &self.kafka_port.to_string(),
            "--amqp-port",
            &self.amqp_port.to_string(),
            "--http-port",
            &self.http_port.to_string(),
        ]);
        command.arg("--data-dir").arg(self.data_dir()).args(&self.flags);
        command
    }

    pub fn launch(&mut self) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.scratch.path().join("log"))
            .unwrap();
        let mut command = self.serve_command();
        command.stdout(Stdio::piped()).stderr(log);
        let mut child = if self.refuses_io_uring {
            without_io_uring(|| command.spawn())
        } else {
            command.spawn()
        }
        .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        self.process = Some(Process(child));
        self.banner = lines.take(10).collect::<Vec<_>>().join("\n");
        let is_portable =
            self.refuses_io_uring || self.setup.as_deref() == Some(LITTLE_LOCKED_MEMORY);
        assert!(
            self.banner.is_empty() || self.banner.contains("portable") == is_portable,
            "{}",
            self.banner
        );
        let port_after = |scheme: &str| {
            let url = self.banner.split_whitespace().find(|word| word.starts_with(scheme));
            url.unwrap_or_else(|| panic!("it did not start: {}", self.log()))
                .rsplit(':')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        [self.port, self.pulsar_port, self.kafka_port, self.amqp_port, self.http_port] =
            ["geminga://", "pulsar://", "PLAINTEXT://", "amqp://", "http://"].map(port_after);
    }

    /// Starts it, expecting it to refuse, and returns its one sentence.
    pub fn refusal(&self) -> String {
        refusal_of(self.serve_command())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("it is not running")
    }

    pub fn kill(&mut self) {
        let mut process = self.process.take().expect("it is not running");
        assert_eq!(process.0.try_wait().unwrap(), None, "it had died already");
    }

    pub fn crash_and_restart(&mut self) {
        self.kill();
        self.launch();
    }

    pub fn stop(&mut self, signal: Signal) {
        self.process().signal(signal);
        let status = self.process.take().unwrap().wait();
        assert!(status.success(), "it stopped with {status}");
    }

    pub fn url(&self) -> String {
        format!("geminga://{}:{}", self.host, self.port)
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.url()).await.unwrap()
    }

    pub async fn producer(&self, topic: &str) -> Producer {
        self.client().await.producer(topic, Default::default()).await.unwrap()
    }

    /// Joins the subscription `s`, from the earliest message if it is new.
    pub async fn consumer(&self, topic: &str, kind: SubscriptionType) -> Consumer {
        let options = ConsumerOptions::default().subscription_type(kind).start(Position::Earliest);
        self.client()
            .await
            .consumer(topic, "s", options.nack_delay(Duration::from_millis(20)))
            .await
            .unwrap()
    }

    /// A client command, with its words separated by spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = geminga();
        command.envs(self.token.iter().map(|token| ("GEMINGA_TOKEN", token)));
        command.args(words.split(' ')).env("GEMINGA_URL", self.url());
        command.env("GEMINGA_ADMIN_URL", format!("http://{}:{}", self.host, self.http_port));
        command
    }

    pub fn run(&self, words: &str, input: &[u8]) -> Output {
        let mut child = self
            .command(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            // A command that refuses may exit before it has read everything.
            scope.spawn(move || _ = stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }

    pub fn pipe(&self, words: &str, input: &[u8]) -> Vec<u8> {
        let output = self.run(words, input);
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn ok(&self, words: &str) -> String {
        String::from_utf8(self.pipe(words, b"")).unwrap()
    }

    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json"))).unwrap()
    }

    /// Runs a command that must be refused, and returns why.
    pub fn refused(&self, words: &str) -> String {
        let output = self.run(words, b"x\n");
        assert_eq!(output.status.code(), Some(1), "{words}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn backlog(&self, topic: &str) -> u64 {
        self.json(&format!("subscriptions describe {topic} s"))["msgBacklog"].as_u64().unwrap()
    }

    /// A number among the statistics of a topic.
    pub fn stat(&self, topic: &str, field: &str) -> u64 {
        self.json(&format!("topics describe {topic}"))[field].as_u64().unwrap()
    }

    /// Everything that a reader gets.
    pub fn read_all(&self, topic: &str) -> Vec<u8> {
        self.pipe(
            &format!("consume {topic} --from earliest --count {}", self.stat(topic, "msgRetained")),
            b"",
        )
    }

    /// A command on the data directory.
    pub fn offline(&self, command: &str, input: &[u8]) -> (Option<i32>, String) {
        let output =
            self.run(&format!("{command} --data-dir {}", self.data_dir().display()), input);
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    pub fn http(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let bearer = self.token.as_ref().map(|token| format!("Bearer {token}"));
        self.http_with(
            &Vec::from_iter(bearer.as_deref().map(|value| ("authorization", value))),
            method,
            path,
            body,
        )
    }

    pub fn http_with(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: &str,
    ) -> (u16, Value) {
        let response = self.http_response(headers, method, path, body);
        let text = str::from_utf8(response.body()).unwrap();
        (response.status().as_u16(), serde_json::from_str(text).unwrap_or(text.into()))
    }

    pub fn http_response(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: &str,
    ) -> hyper::Response<Vec<u8>> {
        let prefix = if path.starts_with('/') { "" } else { "/admin/v2/" };
        let uri = format!("http://{}:{}{prefix}{path}", self.host, self.http_port);
        // With no certificates to trust, the client does not load the system's.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let mut request = client.request(method.parse().unwrap(), uri).body(body.to_owned());
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let call = async {
            let response = request.send().await.unwrap();
            let mut whole = hyper::Response::new(Vec::new());
            *whole.status_mut() = response.status();
            *whole.headers_mut() = response.headers().clone();
            *whole.body_mut() = response.bytes().await.unwrap().into();
            whole
        };
        // The test may be inside a runtime already.
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| scope.spawn(|| runtime().block_on(call)).join().unwrap())
    }

    /// A counter of the cores or of their shards, added up.
    pub fn counter(&self, name: &str) -> u64 {
        let (_, cores) = self.http("GET", "broker-stats/cores", "");
        let both = cores
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|core| core["shards"].as_array().unwrap().iter().chain([core]));
        both.filter_map(|holder| holder[name].as_u64())
            .reduce(|a, b| a + b)
            .expect("there is no such counter")
    }

    pub fn peak_resident_mib(&self) -> u64 {
        self.status_mib("VmHWM:")
    }

    pub fn status_mib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process().0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }

    /// One kind of file of shard 0, in order.
    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.data_dir().join("shards/0"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> =
            paths.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
        paths.sort();
        paths
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the broker's log:\n{}", self.log());
        } else if self.process.is_some() {
            self.kill();
        }
    }
}

/// Runs a broker that must not start, and returns its one sentence.
pub fn refusal_of(mut command: Command) -> String {
    let mut process =
        Process(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let status = process.wait();
    let text = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)) && text.lines().count() == 1, "{status}: {text}");
    text
}

pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Like [`wait_until`], for a condition that the test's own clients must run to bring about.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Sends each number as text, and waits until all are durable.
pub async fn send_numbers(producer: &Producer, numbers: std::ops::Range<u64>) {
    for number in numbers {
        producer.enqueue(Outgoing::new(&number.to_string())).await.unwrap();
    }
    producer.flush().await.unwrap();
}

pub fn number(message: &Message) -> u64 {
    str::from_utf8(message.payload().unwrap()).unwrap().trim().parse().unwrap()
}

pub fn numbers(messages: &[Message]) -> Vec<u64> {
    messages.iter().map(number).collect()
}

pub async fn receive(consumer: &Consumer, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let message = consumer.receive(DEADLINE).await.unwrap();
        messages.push(
            message.unwrap_or_else(|| panic!("only {} of {count} messages came", messages.len())),
        );
    }
    messages
}

/// Numbered lines, each padded to `width` bytes.
pub fn lines(numbers: std::ops::Range<u64>, width: usize) -> Vec<u8> {
    numbers.flat_map(|number| format!("{number:width$}\n").into_bytes()).collect()
}
