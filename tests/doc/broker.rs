// A broker for the examples in the client's documentation. Each example is a process of its own,
// which cannot find the binary, so this runs the command on a thread.

struct Broker {
    url: String,
    serving: Option<std::thread::JoinHandle<std::process::ExitCode>>,
    _data: tempfile::TempDir,
}

impl Broker {
    fn start() -> Self {
        // An address of this process's own, so that examples running side by side share no port.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let host = format!("127.{}.{b}.{c}", a | 0x80);
        let data = tempfile::tempdir().unwrap();
        let port = std::net::TcpListener::bind((host.as_str(), 0)).unwrap().local_addr().unwrap().port().to_string();
        let arguments = ["geminga", "serve", "--bind", &host, "--port", &port, "--pulsar-port", "0", "--kafka-port", "off", "--http-port", "0", "--segment-size", "1M"]
            .map(std::ffi::OsString::from)
            .into_iter()
            .chain(["--data-dir".into(), data.path().into()]);
        let serving = std::thread::spawn(move || geminga::run_command_line(arguments));
        Self { url: format!("geminga://{host}:{port}"), serving: Some(serving), _data: data }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM).unwrap();
            assert_eq!(self.serving.take().unwrap().join().unwrap(), std::process::ExitCode::SUCCESS);
        }
    }
}
