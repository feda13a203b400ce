"""Small Python packages, as wheels and as pip leaves them installed."""

import json
import zipfile


def package_files(
    name, *, version="1.0", tag="py3-none-any", needs=(), fields="", entry_points="", files=None
):
    """Return a package's files. Without `files`, it is one empty module."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    requirements = "".join(f"Requires-Dist: {need}\n" for need in needs)
    texts = {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{fields}{requirements}"
        ),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": entry_points,
    }
    contents = {
        **(files or {f"{module}.py": b""}),
        **{path: text.encode() for path, text in texts.items()},
    }
    record = f"{info}/RECORD"
    return {**contents, record: "".join(f'"{path}",,\n' for path in (*contents, record)).encode()}


def publish(folder, name, *, version="1.0", tag="py3-none-any", **package):
    """Write a wheel, and return it."""
    wheel = folder / f"{name.replace('-', '_')}-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in package_files(name, version=version, tag=tag, **package).items():
            archive.writestr(path, content)
    return wheel


def install(site, name, *, origin=None, **package):
    """Lay a package out in `site`. `origin` is what pip notes of one that came from no index."""
    for path, content in package_files(name, **package).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_bytes(content)
        if origin and path.endswith("/METADATA"):
            (site / path).with_name("direct_url.json").write_text(json.dumps(origin))
