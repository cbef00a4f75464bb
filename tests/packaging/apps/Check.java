import ai.gorgon.*;
import java.io.File;
import java.io.FileInputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.*;
import java.util.concurrent.*;

/** Uses the Java API as an app would, and prints what it saw: a name and a value on each line. */
public class Check {
    static final List<Message> CHAT = Arrays.asList(Message.user("O\u00f9 est le \ud83e\udd84?"));

    static void show(String name, Object value) {
        byte[] bytes = String.valueOf(value).getBytes(StandardCharsets.UTF_8);
        System.out.println(name + " " + Base64.getEncoder().encodeToString(bytes));
    }

    static void show(String name, Answer answer) {
        show(name + ".tokens", Arrays.toString(answer.getTokens()));
        show(name + ".text", answer.getText());
        show(name + ".finish", answer.getFinish());
    }

    static void showFailure(String name, Callable<?> call) {
        try {
            show(name, "returned " + call.call());
        } catch (Exception error) {
            show(name, (error instanceof GorgonException ? ((GorgonException) error).getKind() + " " : "") + error);
        }
    }

    static Options endless() {
        return new Options().ignoreEos(true);
    }

    /** Runs `interfere` on this thread while an answer is under way on another. */
    static Answer during(Session session, Runnable interfere) throws Exception {
        CountDownLatch started = new CountDownLatch(1);
        Semaphore resume = new Semaphore(0);
        FutureTask<Answer> task = new FutureTask<>(() -> session.chat(CHAT, endless(), text -> {
            started.countDown();
            resume.acquireUninterruptibly();
        }));
        new Thread(task).start();
        started.await();
        interfere.run();
        resume.release(10000);
        return task.get();
    }

    /** Interrupts a long request that has no reason to call back, and says whether its response still came. */
    static String interruptRequest(Session session) throws Exception {
        List<String> responses = new ArrayList<>();
        String body = "{\"prompt\": \"a\", \"n\": 64, \"ignore_eos\": true}";
        FutureTask<String> task = new FutureTask<>(
                () -> session.request(body, responses::add) + " " + responses.size() + " " + Thread.interrupted());
        Thread thread = new Thread(task);
        thread.start();
        while (thread.isAlive() && Arrays.stream(thread.getStackTrace()).noneMatch(
                frame -> frame.isNativeMethod() && frame.getMethodName().equals("request"))) {
            Thread.sleep(1);
        }
        Thread.sleep(20);
        thread.interrupt();
        return task.get();
    }

    public static void main(String[] arguments) throws Exception {
        File packaged = new File(arguments[0]);
        File folder = new File(arguments[1], "app files");
        List<String> fetched = new ArrayList<>();
        Bundles.Source source = name -> {
            fetched.add(name);
            return new FileInputStream(new File(packaged, name));
        };
        Bundles.Source broken = name -> source.open(name.equals("weights.safetensors") ? "config.json" : name);
        showFailure("badDownload", () -> Bundles.install(broken, folder));
        fetched.clear();
        Bundles.install(source, folder);
        show("resumed", fetched);
        fetched.clear();
        Bundles.install(source, folder);
        show("installedAgain", fetched);
        showFailure("noBundle", () -> Model.open(new File(arguments[1], "missing")));

        Model model = Model.open(folder, new Model.Settings().threads(2).contextSize(400));
        show("model", model.getName() + " " + model.getQuantization() + " " + model.getContextSize());
        Session session = model.newSession();
        Session spare = model.newSession();
        model.close();
        showFailure("closedModel", model::newSession);

        List<String> pieces = new ArrayList<>();
        show("chat", session.chat(CHAT, new Options().maxTokens(24), pieces::add));
        show("streamed", String.join("", pieces));
        show("pieces", pieces.size());
        Options sampling = new Options().maxTokens(24).temperature(0.9f).topK(50).topP(0.95f).minP(0.01f).seed(7)
                .repetitionPenalty(1.2f).presencePenalty(0.3f).frequencyPenalty(0.6f).logitBias(70, 3).logitBias(9, -2);
        show("sampled", session.generate("\ud83e\udd84 raw", sampling));
        show("stopped", session.generate("raw", new Options().logitBias(70, 100).stop("\ud83e\udd84", arguments[2])));
        String body = new String(Files.readAllBytes(new File(arguments[1], "request.json").toPath()), "UTF-8");
        session.request(body, response -> show("response", response));

        show("cancelled", during(session, session::cancel));
        show("interrupted", session.chat(CHAT, endless(), text -> Thread.currentThread().interrupt()));
        show("interruptedBefore", session.chat(CHAT, endless()));
        Thread.interrupted();
        show("interruptedRequest", interruptRequest(session));
        during(session, () -> {
            showFailure("busy", () -> session.chat(CHAT, endless()));
            session.cancel();
        });
        showFailure("thrown", () -> session.chat(CHAT, endless(), text -> {
            throw new ArithmeticException("from the listener");
        }));
        showFailure("badOption", () -> session.chat(CHAT, new Options().temperature(Float.NaN)));
        showFailure("tooLong", () -> session.generate(String.join("", Collections.nCopies(400, "a")), endless()));
        show("closedDuring", during(spare, spare::close));
        showFailure("closedSession", () -> spare.chat(CHAT, endless()));

        session.cancel();
        session.reset();
        show("afterwards", session.chat(CHAT, new Options().maxTokens(24)));
        show("long", session.chat(CHAT, endless()));
        session.close();
        session.close();
    }
}
