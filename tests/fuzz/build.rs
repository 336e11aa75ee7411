//! Does what the main package's build script does, and turns on the rigs that its tests use.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rustc-cfg=test");
    println!("cargo::rerun-if-changed=../../schema/pulsar.proto");
    prost_build::compile_fds(protox::compile(["pulsar.proto"], ["../../schema"])?)?;
    Ok(())
}
