package ai.gorgon;

import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.security.DigestOutputStream;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Brings a bundle from an app's assets or from a server into a folder, since the runtime maps real files. */
public final class Bundles {
    /** Opens one of a bundle's files. */
    public interface Source {
        InputStream open(String name) throws IOException;
    }

    private static final String CHECKSUMS = "SHA256SUMS";
    private static final Pattern LINE = Pattern.compile("([0-9a-f]{64})  (\\w[\\w.-]*)");

    private Bundles() {}

    /**
     * Copies the files that the folder lacks or holds in another version, and checks each. Returns the folder.
     *
     * <p>It is quick when nothing has changed. After a failure, the next call keeps the files that were complete.
     */
    public static synchronized File install(Source source, File folder) throws IOException {
        String checksums = readText(source.open(CHECKSUMS));
        File record = new File(folder, CHECKSUMS);
        boolean installed = record.isFile() && readText(new FileInputStream(record)).equals(checksums);
        if (!folder.isDirectory() && !folder.mkdirs() || !installed && record.exists() && !record.delete()) {
            throw new IOException("cannot write to " + folder);
        }
        for (String line : checksums.split("\r?\n")) {
            Matcher listed = LINE.matcher(line);
            if (!listed.matches()) {
                throw new IOException("the bundle's " + CHECKSUMS + " is damaged; check its address");
            }
            File file = new File(folder, listed.group(2));
            if (!file.isFile() || !installed && !copy(new FileInputStream(file), new Discard()).equals(listed.group(1))) {
                fetch(source, file, listed.group(1));
            }
        }
        if (!installed) {
            try (OutputStream output = new FileOutputStream(record)) {
                output.write(checksums.getBytes(StandardCharsets.UTF_8));
            }
        }
        return folder;
    }

    private static void fetch(Source source, File file, String digest) throws IOException {
        File partial = new File(file.getPath() + ".partial");
        try {
            try (FileOutputStream output = new FileOutputStream(partial)) {
                if (!copy(source.open(file.getName()), output).equals(digest)) {
                    throw new IOException(file.getName() + " differs from the bundle's " + CHECKSUMS + "; try again");
                }
                output.getFD().sync();
            }
            // Writing in place would crash a model that has the old file mapped.
            if (!partial.renameTo(file)) {
                throw new IOException("cannot replace " + file);
            }
        } finally {
            partial.delete();
        }
    }

    private static String readText(InputStream input) throws IOException {
        ByteArrayOutputStream text = new ByteArrayOutputStream();
        copy(input, text);
        return text.toString("UTF-8");
    }

    /** Closes the input, and returns its SHA-256. */
    private static String copy(InputStream input, OutputStream output) throws IOException {
        try (InputStream from = input) {
            DigestOutputStream to = new DigestOutputStream(output, MessageDigest.getInstance("SHA-256"));
            byte[] buffer = new byte[1 << 16];
            for (int count = from.read(buffer); count >= 0; count = from.read(buffer)) {
                to.write(buffer, 0, count);
            }
            return String.format("%064x", new BigInteger(1, to.getMessageDigest().digest()));
        } catch (NoSuchAlgorithmException error) {
            throw new IllegalStateException(error);
        }
    }

    private static final class Discard extends OutputStream {
        @Override
        public void write(int value) {}

        @Override
        public void write(byte[] bytes, int offset, int length) {}
    }
}
