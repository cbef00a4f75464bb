// swift-tools-version:5.6
import PackageDescription

let package = Package(
    name: "Gorgon",
    platforms: [.iOS(.v15), .macCatalyst(.v15)],
    products: [.library(name: "Gorgon", targets: ["Gorgon"])],
    targets: [
        .binaryTarget(name: "GorgonModels", path: "GorgonModels.xcframework"),
        .target(name: "CGorgon", dependencies: ["GorgonModels"], cSettings: [.define("GORGON_LINKED_MODELS")]),
        .target(name: "Gorgon", dependencies: ["CGorgon"]),
    ],
    cLanguageStandard: .c11
)
