use protobuf_codegen::{Codegen, Customize};

fn main() {
    println!("cargo::rerun-if-changed=api.proto");
    Codegen::new()
        .pure()
        .include(".")
        .input("api.proto")
        .customize(Customize::default().lite_runtime(true))
        .cargo_out_dir("generated")
        .run_from_script();
}
